# Three steps of the GAN to one of the captioner. There are no files to prepare: shapes.py draws the data.
store: runs/gan
defaults:
  dataset:
    target: "shapes.py:Shapes"
    options: {count: 4000}
    validation: {unseen: {count: 256, first: 4000}}
  batch_size: 32
  threads: 1
stages:
  - name: gan
    image_size: 32
    model: {target: "stages.py:Gan"}
    needs: [captioner]
    steps: 900
    steps_per_job: 60
    optimizer: {lr: 1.0e-3, betas: [0.0, 0.99], warmup_steps: 0, clip: null}
  - name: captioner
    model: {target: "stages.py:Captioning"}
    needs: [gan]
    steps: 600
    steps_per_job: 20
    optimizer: {lr: 5.0e-3, warmup_steps: 0}
    early_stopping: {metric: accuracy, patience: 4, min_delta: 0.01}
evaluation: {validation_examples: 256}
preview:
  prompts: [red circle, small red square, green triangle, small green circle, blue square, small yellow triangle]
  count: 24

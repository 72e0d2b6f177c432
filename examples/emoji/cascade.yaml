# A 32 -> 64 px cascade that learns emoji on two CPU cores. make_folder.py writes its data.
store: runs/emoji
data:
  path: data/train
  validation: {held_out: data/held_out}
text:
  encoder: google-t5/t5-small
  max_tokens: 16
defaults:
  optimizer: {schedule: cosine}
stages:
  - name: base
    image_size: 32
    model: {kind: transformer, preset: tiny, width: 192, depth: 4, patch_size: 8}
    batch_size: 64
    steps: 8000
    steps_per_job: 1000
    sampling: {guidance: 2}
  - name: sr
    image_size: 64
    crop_size: 32
    model: {kind: transformer, preset: tiny, width: 96, depth: 3}
    batch_size: 16
    steps: 8000
    steps_per_job: 1000
preview:
  prompts: [grinning face, red apple, dog face, rocket]

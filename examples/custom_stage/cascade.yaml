store: runs/flow
data:
  path: data/dots
  channels: 1
  validation: {few: data/few, many: data/many}
text: null
defaults:
  image_size: 16
  model: {kind: custom, target: "flow.py:Flow", options: {width: 32}}
  steps_per_job: 200
stages:
  - name: dots
    steps: 1000
    optimizer: {lr: 3.0e-3, warmup_steps: 20, schedule: step, milestones: [600, 800], gamma: 0.3}
    curriculum:
      - {where: {marks: {max: 1}}}
      - {from_step: 200, where: {marks: {max: 2}}}
      - {from_step: 400}
  - name: rings
    after: dots
    init_from: {stage: dots}
    data: {path: data/rings, validation: 0.1}
    steps: 400
    optimizer: {lr: 1.0e-3, warmup_steps: 20}

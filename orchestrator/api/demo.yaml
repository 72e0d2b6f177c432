# The demo's cascade: small enough for two CPU cores. Edit it and run `cascade train` on it.
store: run
data:
  path: data
  validation: 0.05
text:
  encoder: google-t5/t5-small
  max_tokens: 6
defaults:
  devices: 1
  model: {kind: transformer, preset: tiny, width: 64}
  optimizer: {warmup_steps: 30, schedule: cosine}
stages:
  - name: base
    image_size: 16
    batch_size: 32
    steps: 960
    steps_per_job: 320
    sampling: {guidance: 1.5, sampler: dpm++sde}  # the captions leave little to guide
  - name: sr
    image_size: 32
    batch_size: 8
    steps: 1200
    steps_per_job: 400
evaluation: {every: 1}
preview:
  prompts: [a red circle, a green triangle, a blue square, a yellow cross]
  count: 16
  every: 1

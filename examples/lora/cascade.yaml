# Teaches a model of CIFAR-10 photos to draw cut-outs. `cascade init --from` writes these settings for two CPU cores.
store: runs/stamps
data:
  path: /usr/share/tuxpaint/stamps  # from Debian's tuxpaint-stamps-default
  fit: pad
stages:
  - name: base
    model: {pretrained: google/ddpm-cifar10-32, revision: 267b167dc01f0e4e61923ea244e8b988f84deb80}
    lora: {rank: 8}
    batch_size: 8
    steps: 400
    steps_per_job: 100
    optimizer: {warmup_steps: 20}
    sampling: {sampler: dpm++, steps: 25}
evaluation: {every: 1, validation_examples: 64}
preview: {every: 1}

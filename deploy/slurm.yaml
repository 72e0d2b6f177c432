# On the login node: cascade submit deploy/slurm.yaml
store: /scratch/me/runs/birds        # every node must see both of these
data: {path: /scratch/me/data/birds}
device: cuda
defaults:
  batch_size: 512
  steps: 200000
stages:
  - {name: base, image_size: 64, model: {preset: large}}
  - {name: sr, image_size: 256, model: {preset: medium}}

cluster:
  via: slurm
  nodes: 4
  gpus_per_node: 8
  cpus_per_node: 64
  memory_per_node: 480G
  partition: gpu
  account: my-project
  time: 12h                          # limits one allocation; the job is requeued until the run is done
  setup: [module load cuda]
  env: {HF_HUB_OFFLINE: 1}           # for nodes without the internet, after `hf download google-t5/t5-small`
  raw:
    slurm: [--qos=normal]

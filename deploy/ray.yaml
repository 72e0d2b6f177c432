# Start any Ray cluster, such as that of deploy/ray-cluster.yaml, then run: cascade submit deploy/ray.yaml
store: s3://my-bucket/runs/birds
data: {path: /data/birds}            # as the nodes see it
device: cuda
defaults:
  batch_size: 512
  steps: 200000
stages:
  # A cluster that autoscales grows to the numbers that stages ask for.
  - {name: base, image_size: 64, model: {preset: large}, devices: 8}
  - {name: sr, image_size: 256, model: {preset: medium}, devices: 8}

cluster:
  via: ray
  address: http://127.0.0.1:8265

# Install KubeRay's operator, then run: cascade submit deploy/kuberay.yaml
store: s3://my-bucket/runs/birds
data: {path: /data/birds}
device: cuda
defaults:
  batch_size: 512
  steps: 200000
stages:
  - {name: base, image_size: 64, model: {preset: large}}
  - {name: sr, image_size: 256, model: {preset: medium}}

cluster:
  via: kuberay
  image: me/cascade:0.1.0            # from deploy/Dockerfile
  namespace: ml
  nodes: 2
  gpus_per_node: 8
  cpus_per_node: 64
  memory_per_node: 480G
  volumes: {/data: training-images}  # a claim that many pods can mount
  secrets: [store-keys]              # kubectl create secret generic store-keys --from-env-file=aws.env
  raw:
    pod: {serviceAccountName: default}
    worker_pod:
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

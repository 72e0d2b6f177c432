# A cluster on AWS for Ray's cluster launcher, which adds GPU nodes as a run asks for them.
#   ray up deploy/ray-cluster.yaml
#   ray dashboard deploy/ray-cluster.yaml    # keeps the Jobs API at http://127.0.0.1:8265, over SSH
cluster_name: cascade
max_workers: 2
idle_timeout_minutes: 10
provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

docker:
  image: me/cascade:0.1.0   # from deploy/Dockerfile
  container_name: cascade
  run_options: ["--volume=/data:/data:ro"]
  worker_run_options: ["--gpus=all"]

# Every node needs the images at /data, and rights to the store's bucket. You and the head also need
# ssm:GetParameters, with which EC2 looks up the ImageId.
initialization_commands:
  - sudo mkdir -p /data && (mountpoint -q /data || sudo mount -t nfs4 my-file-system:/ /data)

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # AWS's current image with Docker and NVIDIA's driver. Without an ImageId, Ray takes one with Ubuntu 18.04.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: cascade-head}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 96, GPU: 8, "accelerator_type:A100": 1}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      IamInstanceProfile: {Name: cascade-worker}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]

# The launcher would otherwise install another Ray over that of the image.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

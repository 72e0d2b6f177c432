# From the repository's root: docker build -f deploy/Dockerfile -t me/cascade .
# Ray's own image has what its autoscaler and KubeRay call, such as ssh, rsync and wget. Its variant without CUDA
# is enough, since torch's Linux wheels bring CUDA and NCCL along. The nodes need NVIDIA's driver and container runtime.
FROM rayproject/ray:2.61.0-py311

# `compile` needs a C compiler on a GPU, and a C++ compiler on a CPU.
RUN sudo apt-get update && sudo apt-get install --yes --no-install-recommends gcc g++ libc6-dev \
    && sudo rm -rf /var/lib/apt/lists/*

COPY --chown=ray constraints.txt pyproject.toml README.md LICENSE /tmp/source/
COPY --chown=ray schemas /tmp/source/schemas
COPY --chown=ray workers /tmp/source/workers
COPY --chown=ray orchestrator /tmp/source/orchestrator
ARG EXTRAS=s3
# boto3 is for Ray's autoscaler on AWS. Naming it here gets a version whose botocore s3fs can use.
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[${EXTRAS}]" boto3 \
    && rm -rf /tmp/source

# NVIDIA's runtime mounts the driver only if these two ask for it.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here instead.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV RAY_USAGE_STATS_ENABLED=0

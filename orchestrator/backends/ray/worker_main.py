"""Holds the train function of a Ray worker, which joins its process group and then runs jobs."""

import os
import socket
from datetime import timedelta

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from orchestrator.backends.ray.broker import ActorLink
from orchestrator.backends.ray.worker_group import GroupSpec
from workers.distributed.process_group import ProcessGroup
from workers.runtime.failures import machine_fault
from workers.worker import forwarding_messages, serve

# The other ranks wait in a collective while rank 0 waits for an upload. The watchdog detects real hangs.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


def work(spec: GroupSpec) -> None:
    context = ray.train.get_context()
    process = ray.get_runtime_context()
    rank = context.get_world_rank()
    node = process.get_node_id()
    worker_config = ray.get(spec.broker.register.remote(spec.id, process.current_actor, node))
    if spec.directory:
        os.chdir(spec.directory)
    if worker_config.device == "cuda":
        from ray.train.torch import get_device

        torch.cuda.set_device(get_device())
    process_group = ProcessGroup(worker_config.device, rank, spec.workers, ray.get_gpu_ids(), node)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(process_group.device)
    if spec.workers > 1:
        on_gpus = worker_config.device == "cuda"
        _use_the_nodes_interface()
        dist.init_process_group(
            "nccl" if on_gpus else "gloo",
            store=_rendezvous_store(spec, rank),
            rank=rank,
            world_size=spec.workers,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=process_group.device if on_gpus else None,
        )
        # accelerate reads these. It finds the process group initialised, and so never connects to the address.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(spec.workers), MASTER_ADDR="127.0.0.1")
        os.environ["LOCAL_RANK"] = str(context.get_local_rank())
        os.environ["LOCAL_WORLD_SIZE"] = str(context.get_local_world_size())
    link = ActorLink(spec.broker, spec.id, rank)
    try:
        with forwarding_messages(link, process_group):
            serve(worker_config, process_group, link)
    except Exception as error:
        # The driver has been told. The original may not survive pickling on its way to Ray's controller.
        raise RuntimeError(machine_fault(error) or repr(error)) from None


def _use_the_nodes_interface() -> None:
    """Points gloo at the node's address. It would use the host name, which Debian and Ubuntu resolve to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ray.util.get_node_ip_address() for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _rendezvous_store(spec: GroupSpec, rank: int) -> Store:
    if spec.rendezvous:
        return FileStore(str(spec.rendezvous), spec.workers)
    if rank:
        host, port = ray.get(spec.broker.master_address.remote(spec.id))
        return TCPStore(host, port, spec.workers, timeout=_COLLECTIVE_TIMEOUT)
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=spec.workers)
    port = listener.getsockname()[1]
    spec.broker.set_master_address.remote(spec.id, host, port)
    return TCPStore(
        host, port, spec.workers, is_master=True, timeout=_COLLECTIVE_TIMEOUT, master_listen_fd=listener.detach()
    )

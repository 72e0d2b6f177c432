"""What this machine computes with, and the process-wide torch settings of a job."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from schemas.config import DeviceChoice, DeviceKind
from schemas.errors import UsageError

_OMP_PAUSE_SOFT = 1
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_memory() -> int:
    """Of the smallest GPU here."""
    return int(min(torch.cuda.get_device_properties(number).total_memory for number in range(local_gpus())))


def local_device_kind(choice: DeviceChoice) -> DeviceKind:
    present: dict[DeviceKind, bool] = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if choice == "auto":
        return next(kind for kind, is_present in present.items() if is_present)
    if not present[choice]:
        raise UsageError(
            f"device: '{choice}' was asked for, but torch {torch.__version__} finds no such device here. "
            "Check the driver and the torch build, or use `device: auto`."
        )
    return choice


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[object]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


@contextlib.contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """The number of threads changes the order of sums, and with it the last bits of every result."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def release_cpu_threads() -> None:
    """Ends the calling thread's OpenMP pool, which starts again on demand.

    With more pool threads than cores, even idle ones, GNU's OpenMP sleeps between operations instead of spinning.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


@contextlib.contextmanager
def kernels(*, deterministic: bool, tf32: bool = False) -> Iterator[None]:
    """The fastest kernels, or else reproducible ones. torch has TF32 on for convolutions, and `tf32` adds products."""
    matmul = torch.backends.cuda.matmul
    products = matmul.fp32_precision
    if tf32 := tf32 and products != "tf32":
        matmul.allow_tf32 = True  # after setting only the newer `fp32_precision`, reading this one raises
    was_deterministic, benchmarked = (
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.benchmark,
    )
    if deterministic:
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = not deterministic
    try:
        yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)
        if tf32:
            matmul.allow_tf32 = False
            matmul.fp32_precision = products
        torch.backends.cudnn.benchmark = benchmarked

"""Chooses the device and the precision, and applies a job's process-wide torch settings."""

import contextlib
import ctypes
import os
import re
import subprocess
import warnings
from collections.abc import Iterator

import torch

from schemas.config.run import DeviceChoice, DeviceKind
from schemas.errors import UsageError

_OMP_PAUSE_SOFT = 1
_NVIDIA_SMI_TIMEOUT = 30
_OLDER_BUILD = "CUDA 13 builds need driver 580 and a GPU from Turing on, and the CUDA 12.6 build serves older ones"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_memory() -> int | None:
    """Returns the memory of this machine's smallest GPU, in bytes, or None if it has no GPU."""
    return min((torch.cuda.get_device_properties(number).total_memory for number in range(local_gpus())), default=None)


def gpu_problem() -> str | None:
    """Returns why torch cannot use this machine's NVIDIA GPUs, with the remedy, or None if it can or there are none."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives its reason as a warning, and only once
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    build = f"torch {torch.__version__}"
    if available:
        if (name := _gpu_without_kernels()) is None:
            return None
        return f"{build} has no kernels for the {name}. Install a build that has: {_OLDER_BUILD}"
    reason = next((str(warning.message) for warning in caught if "CUDA" in str(warning.message)), None)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return None
    if not (torch.cuda.device_count() or _driver_lists_gpus() or (reason and "too old" in reason)):
        return None
    if reason is None and torch.version.cuda is None:
        return f"{build} is built without CUDA. Install a CUDA build of it"
    cause = (reason or "CUDA does not start").partition(". ")[0].rstrip(".")
    return f"{build} cannot use the driver ({cause}). Update the driver, or install a build for it: {_OLDER_BUILD}"


def _gpu_without_kernels() -> str | None:
    if torch.version.cuda is None:  # ROCm names its architectures in another way
        return None
    architectures = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    built = [(kind, divmod(int(number), 10)) for kind, number in architectures]
    if not built:
        return None
    for number in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_capability(number)
        # Machine code runs within its major version, and PTX on anything later.
        if not any(version <= gpu and (kind == "compute" or version[0] == gpu[0]) for kind, version in built):
            return str(torch.cuda.get_device_name(number))
    return None


def _driver_lists_gpus() -> bool:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT).stdout
        return listed.startswith(b"GPU ") or b"version mismatch" in listed
    return False


def local_device_kind(choice: DeviceChoice) -> DeviceKind:
    if choice == "cpu":
        return choice
    if choice != "mps" and (problem := gpu_problem()):
        raise UsageError(
            f"device: this machine has a GPU, but {problem}. To use the CPU, set `device: cpu` or --device cpu."
        )
    present: dict[DeviceKind, bool] = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if choice == "auto":
        return next((kind for kind, is_present in present.items() if is_present), "cpu")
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
    """Sets torch's thread count for a while. It changes the order of sums, and so the last bits of every result."""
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
def kernels(*, deterministic: bool, tf32: bool = False, shapes_vary: bool = False) -> Iterator[None]:
    """Selects the fastest or the deterministic kernels. `tf32` enables TF32 for matmuls; convolutions use it anyway."""
    matmul = torch.backends.cuda.matmul
    matmul_precision = matmul.fp32_precision
    if tf32 := tf32 and matmul_precision != "tf32":
        matmul.allow_tf32 = True  # after setting only the newer `fp32_precision`, reading this one raises
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    benchmarked = torch.backends.cudnn.benchmark
    if deterministic:
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = not (deterministic or shapes_vary)  # it searches again for every shape
    try:
        yield
    finally:
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)
        if tf32:
            matmul.allow_tf32 = False
            matmul.fp32_precision = matmul_precision
        torch.backends.cudnn.benchmark = benchmarked

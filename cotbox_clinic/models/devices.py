"""Selection of the device and precision in which a model fits. Importing this module does not import torch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cotbox_clinic.domain.inference import ModelSettings, Precision
from cotbox_clinic.errors import ModelLoadError, UsageError
from cotbox_clinic.models.checkpoint import ModelCheckpoint

GIB = 2**30
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def estimate_memory_bytes(parameter_count: float, precision: Precision) -> float:
    """Return the size of the weights, plus 20% for caches and the backward pass, plus 0.5 GiB for the runtime."""
    return parameter_count * (4 if precision == "float32" else 2) * 1.2 + GIB / 2


def select_device_and_precision(
    name: str, parameter_count: float, settings: ModelSettings, checkpoints: Sequence[ModelCheckpoint] = ()
) -> tuple[str, Precision]:
    """Return the device, and the best precision in which the model fits and none of `checkpoints` overflows."""
    device = _validate_device(settings.device) if settings.device else _select_device()
    available_bytes = _get_memory_bytes(device)
    precisions = [settings.precision] if settings.precision else _list_precisions(device)
    for precision in precisions:
        if estimate_memory_bytes(parameter_count, precision) <= available_bytes:
            if precision == "float16" and any(checkpoint.overflows_in_float16() for checkpoint in checkpoints):
                # bfloat16 is emulated on this GPU but has the same size. Loading rejects an explicit float16.
                return device, settings.precision or "bfloat16"
            return device, precision
    required_gib = estimate_memory_bytes(parameter_count, precision) / GIB
    raise ModelLoadError(
        f"{name} needs about {required_gib:.1f} GiB in {precision}, and {device} has {available_bytes / GIB:.1f} GiB.\n"
        "Choose a smaller model (see `cotbox-clinic models list`), or set another device"
        + (" or precision." if settings.precision == "float32" else ".")
    )


def _select_device() -> str:
    import torch

    if torch.cuda.is_available():
        return max((f"cuda:{index}" for index in range(torch.cuda.device_count())), key=_get_memory_bytes)
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _validate_device(device: str) -> str:
    import torch

    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    if (name := device.strip().lower()) not in available:
        raise UsageError(
            f"There is no device {device!r} here. PyTorch {torch.__version__} finds: {', '.join(available)}."
        )
    return name


def _list_precisions(device: str) -> list[Precision]:
    """Return precisions, best first. Emulated bfloat16 is slow and float16 can overflow, so both come last."""
    import torch

    if device.startswith("cuda"):
        return ["bfloat16"] if torch.cuda.get_device_capability(device)[0] >= 8 else ["float32", "float16"]
    return (
        ["bfloat16"] if device == "mps" or torch.cpu.get_capabilities().get("avx512_bf16") else ["float32", "bfloat16"]
    )


def _get_memory_bytes(device: str) -> int:
    import psutil
    import torch

    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(device)[0]
    if device == "mps":
        return torch.mps.recommended_max_memory()
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(path.read_text()))
    return int(min(limits))

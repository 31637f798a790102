"""The switches that decide which kernels run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch.distributions import Distribution

_C: Any = torch._C


def _flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return (
        partial(_C._get_fp32_precision_getter, backend, op),
        partial(_C._set_fp32_precision_setter, backend, op),
    )


def _attention(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")


def _reduction(dtype: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    read, write = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return read, lambda value: write(*value)


def _set_matmul_precision(value: str | None) -> None:
    torch.set_float32_matmul_precision(value or "highest")


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Torch refuses to answer once the per-backend flags are in use.
        return None


def _cudnn_allow_tf32() -> bool | None:
    try:
        return bool(_C._get_cudnn_allow_tf32())
    except RuntimeError:  # Torch refuses to answer while it disagrees with the per-op flags.
        return None


def _set_cudnn_allow_tf32(value: bool | None) -> None:
    if value is not None:
        _C._set_cudnn_allow_tf32(value)


BACKEND_FLAGS = (
    *map(_flag, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    *map(_flag, ("mkldnn_enabled", "mkldnn_deterministic")),
    *map(_attention, ("flash", "mem_efficient", "math", "cudnn")),
    *map(_reduction, ("fp16", "bf16")),
    _flag("cublas_allow_fp16_accumulation"),
    # These two overwrite the per-op precisions, so they come before those.
    (_matmul_precision, _set_matmul_precision),
    (_cudnn_allow_tf32, _set_cudnn_allow_tf32),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (lambda: Distribution._validate_args, Distribution.set_default_validate_args),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    *(_precision(kind, op) for kind in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
)
"""A getter and a setter for each flag that changes which kernels run."""


def rounds_float32(device: torch.device, ops: Sequence[str] = ("matmul", "conv", "rnn")) -> bool:
    """Whether these kinds of op may compute float32 with fewer bits on this device.

    Name only the kinds that ran: by default cuDNN uses TF32, but matrix products do not.
    """
    backend, kinds = "mkldnn", set(ops)
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (8, 0):  # TF32 came with Ampere.
            return False
        backend = "cuda"
        if kinds & {"conv", "rnn"}:  # Without cuDNN they are matrix products.
            kinds = kinds | {"matmul"} if _C._get_cudnn_enabled() else {"matmul"}
    return any(_C._get_fp32_precision_getter(backend, op) in ("tf32", "bf16") for op in kinds)

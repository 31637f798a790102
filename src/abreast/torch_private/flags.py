"""The switches that decide which kernels run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributions import Distribution

from abreast.torch_private.names import optional, required, required_attributes

Flag = tuple[Callable[[], object], Callable[[Any], object]]
"""A flag's getter and its setter."""

required_attributes("torch.distributions.Distribution", "_validate_args")

_get_precision = required("torch._C._get_fp32_precision_getter")
_set_precision = required("torch._C._set_fp32_precision_setter")
_is_cudnn_enabled = required("torch._C._get_cudnn_enabled")
_get_cudnn_tf32 = required("torch._C._get_cudnn_allow_tf32")
_set_cudnn_tf32 = required("torch._C._set_cudnn_allow_tf32")
_is_deterministic = required("torch._C._get_deterministic_algorithms")
_only_warns = required("torch._C._get_deterministic_algorithms_warn_only")
_set_deterministic = required("torch._C._set_deterministic_algorithms")

when_cuda_starts = optional("torch.cuda._lazy_call", lambda function: None)
"""Calls a function once the process starts CUDA, or at once if it has."""


def _flag(name: str) -> tuple[Callable[[], object], Callable[..., object]]:
    return required(f"torch._C._get_{name}"), required(f"torch._C._set_{name}")


def _precision(backend: str, op: str) -> Flag:
    return partial(_get_precision, backend, op), partial(_set_precision, backend, op)


def _attention(name: str) -> Flag:
    return required(f"torch._C._get_{name}_sdp_enabled"), required(f"torch._C._set_sdp_use_{name}")


def _reduction(dtype: str) -> Flag:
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
        return bool(_get_cudnn_tf32())
    except RuntimeError:  # Torch refuses to answer if the per-op flags disagree with this one.
        return None


def _set_cudnn_allow_tf32(value: bool | None) -> None:
    if value is not None:
        _set_cudnn_tf32(value)


BACKEND_FLAGS: tuple[Flag, ...] = (
    *map(_flag, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    *map(_flag, ("mkldnn_enabled", "mkldnn_deterministic")),
    *map(_attention, ("flash", "mem_efficient", "math", "cudnn")),
    *map(_reduction, ("fp16", "bf16")),
    _flag("cublas_allow_fp16_accumulation"),
    # Setting either of the next two overwrites the per-op precisions, so those are set later.
    (_matmul_precision, _set_matmul_precision),
    (_cudnn_allow_tf32, _set_cudnn_allow_tf32),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (lambda: Distribution._validate_args, Distribution.set_default_validate_args),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    *(_precision(kind, op) for kind in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    (
        lambda: (_is_deterministic(), _only_warns()),
        lambda value: _set_deterministic(value[0], warn_only=value[1]),
    ),
)
"""A getter and a setter for each flag that changes which kernels run."""


def rounds_float32(device: torch.device, ops: Sequence[str] = ("matmul", "conv", "rnn")) -> bool:
    """Whether these kinds of op may compute float32 with fewer bits on this device.

    Name only the kinds that ran: by default cuDNN uses TF32, but matrix products do not.
    """
    backend = "mkldnn"
    kinds = set(ops)
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (8, 0):  # TF32 came with Ampere.
            return False
        backend = "cuda"
        if kinds & {"conv", "rnn"}:  # Both may run as matrix products, and do without cuDNN.
            kinds = kinds | {"matmul"} if _is_cudnn_enabled() else {"matmul"}
    return any(_get_precision(backend, op) in ("tf32", "bf16") for op in kinds)

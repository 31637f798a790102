"""Tensors that are more than dense memory: other libraries' subclasses, and sparse layouts.

A subclass can take over at two levels. It may override `__torch_function__`, as MONAI's and
bitsandbytes' do. Or it may override `__torch_dispatch__`, and is then usually a wrapper: it has a
shape, but keeps its data in other tensors. The overrides of torch, torchvision and abreast are
known, so they do not count here.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from abreast.torch_private.modes import without_modes
from abreast.torch_private.names import required
from abreast.torch_private.operators import written_by_schema
from abreast.torch_private.tensors import is_plain, sparse_parts

_make_wrapper = required("torch.Tensor._make_wrapper_subclass")
_are_subclasses_on = required("torch._C._is_torch_function_enabled")
_DispatchMode: Any = required("torch.utils._python_dispatch.TorchDispatchMode", object)

without_subclasses: Callable[[], AbstractContextManager[object]] = required(
    "torch._C.DisableTorchFunctionSubclass"
)
"""Switch off the `__torch_function__` of subclasses inside a block. Function modes stay on."""

_KNOWN_HANDLERS = ("torch.", "torchvision.", "abreast.")
"""The modules whose handlers either leave all arithmetic to torch, or are dealt with by name."""
_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS)


def overrides_torch_function(kind: Any) -> bool:
    """Whether a class has a `__torch_function__` that may do anything."""
    return not str(kind.__torch_function__.__module__).startswith(_KNOWN_HANDLERS)


def would_call_override(types: Sequence[type]) -> bool:
    """Whether, without modes, torch would now call a `__torch_function__` of these classes.

    Torch lists the class for a property such as `x.T` even while subclasses are switched off.
    """
    return bool(_are_subclasses_on()) and any(map(overrides_torch_function, types))


def overrides_torch_dispatch(tensor: Tensor) -> bool:
    """Whether a tensor's class has a `__torch_dispatch__` that may do anything."""
    handler: Any = type(tensor).__torch_dispatch__
    if handler is Tensor.__torch_dispatch__ or str(handler.__module__).startswith(_KNOWN_HANDLERS):
        return False
    with without_modes():
        return not is_plain(tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a tensor overrides `__torch_dispatch__`, and has no memory of its own."""
    with without_modes():
        return overrides_torch_dispatch(tensor) and not Tensor.data_ptr(tensor)


def has_dense_memory(tensor: Tensor) -> bool:
    """Whether torch's own kernels read a tensor's values from its own strided memory."""
    kind: Any = type(tensor)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__ and overrides_torch_function(kind):
        with without_modes():
            tensor = tensor.detach()
    return is_plain(tensor) and tensor.layout == torch.strided


def blank_wrapper(
    kind: type[Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """Make a wrapper with no attributes yet, without running any code of its class."""
    return _make_wrapper(kind, shape, strides, offset, dtype=dtype, device=device)


def sparse_components(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return the dense tensors in which a tensor of any sparse layout keeps its data."""
    if tensor.layout in _BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in _BY_COLUMNS:
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return sparse_parts(tensor)


class BeforeWrites(_DispatchMode):
    """A dispatch mode that is told of the writes inside a subclass's `__torch_dispatch__`.

    Args:
        notify: Is given the arguments that an operator is about to write to.
    """

    def __init__(self, notify: Callable[[list[object]], None]) -> None:
        super().__init__()
        self.notify = notify

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator would import Dynamo, which takes seconds.

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if types:
            return NotImplemented  # Torch then calls the subclass, with this mode still on.
        if written := written_by_schema(func, args, kwargs or {}):
            self.notify(written)
        return func(*args, **(kwargs or {}))

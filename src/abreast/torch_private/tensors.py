"""Versions, storages and subclasses of tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from abreast.torch_private.modes import without_modes
from abreast.torch_private.names import optional, required, required_attributes

T = TypeVar("T", bound=Tensor)

required_attributes("torch.Tensor", "_version", "_use_count", "_base", "_indices", "_values")
required_attributes("torch.UntypedStorage", "_cdata")

_make_subclass = required("torch.Tensor._make_subclass")
_make_wrapper_subclass = required("torch.Tensor._make_wrapper_subclass")
_without_torch_function = required("torch._C.DisableTorchFunction")
_without_torch_dispatch = required("torch._C._DisableTorchDispatch")
_custom_device_type = required("torch._C._get_privateuse1_backend_name")
_has_storage = required("torch._C._has_storage")
_storage_id = required("torch._C._storage_id")
_storage_use_count = required("torch._C._storage_Use_Count")
_DispatchKey = required("torch._C.DispatchKey")
_DispatchKeySet = required("torch._C.DispatchKeySet")
_forbid_data_pointer = required("torch._C._set_throw_on_mutable_data_ptr")
_PYTREE_NODES = required("torch.utils._pytree.SUPPORTED_NODES", {})
_lazy_clone = required("torch._lazy_clone")
_swap_data_ptr = optional("torch.UntypedStorage._swap_data_ptr_", None)

CAN_SWAP_MEMORY = _swap_data_ptr is not None
"""Whether `swap_memory` works in this release of torch."""
NO_TORCH_FUNCTION = required("torch._C._disabled_torch_function_impl")
"""The `__torch_function__` of a subclass that does not want to see torch calls."""
is_copy_on_write: Callable[[Tensor], bool] = required("torch._C._is_cow_tensor")
"""Whether a tensor's memory still has the mark of `mark_copy_on_write`."""
map_tensors: Callable[..., Any] = required("torch.utils._pytree.tree_map")
"""Apply a function to each leaf of nested containers, as torch's own subclasses do."""


def _one_at_a_time(op: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., list[Tensor]]:
    """Make the plain form of a foreach op, which launches a kernel for each pair of tensors."""
    return lambda tensors, others: [op(x, y) for x, y in zip(tensors, others, strict=True)]


_foreach_copy_ = optional("torch._foreach_copy_", _one_at_a_time(Tensor.copy_))
_foreach_add_ = optional("torch._foreach_add_", _one_at_a_time(Tensor.add_))
_foreach_add = optional("torch._foreach_add", _one_at_a_time(Tensor.add))


def version(tensor: Tensor) -> int:
    """Count the in-place writes to a tensor and its views. An inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version


raw_version: Callable[[Tensor], int] = attrgetter("_version")
"""`version` for `map`, with no Python frame. It raises for an inference tensor."""


def version_counter(tensor: Tensor) -> Tensor:
    """Make a tensor that shares this one's version counter, but keeps little memory alive."""
    if type(tensor) is Tensor:
        counter = tensor.detach()
    else:
        with _without_torch_function(), _without_torch_dispatch():
            counter = Tensor.detach(tensor)
    if counter.nbytes > 4096 and not counter.is_meta:  # Freeing less is not worth the time.
        counter.data = counter.new_empty(0)
    return counter


def own_attributes(attributes: Mapping[str, object]) -> dict[str, object]:
    """Return a tensor's attributes without the marks that Dynamo leaves on it."""
    return {name: value for name, value in attributes.items() if not name.startswith("_dynamo")}


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, or None if it is not a view."""
    return tensor._base


def alias(tensor: Tensor) -> Tensor:
    """Make a leaf that needs a gradient, and shares the memory and version counter of `tensor`."""
    if type(tensor) is Tensor and not isinstance(tensor, nn.Parameter):
        return tensor.detach().requires_grad_()
    leaf = _make_subclass(type(tensor), tensor, True)
    vars(leaf).update(vars(tensor))
    return leaf


def leaf_of(kind: type[T], values: Tensor, requires_grad: bool) -> T:
    """Make a leaf of this class, with the memory and version counter of `values`."""
    return _make_subclass(kind, values, requires_grad)


def leaves_ops_to_torch(kind: Any) -> bool:
    """Whether a class of tensors leaves all arithmetic to torch, as those of image libraries do."""
    if kind is Tensor or kind.__torch_function__ is NO_TORCH_FUNCTION:
        return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return bool(kind.__torch_function__.__module__.startswith(("torch._tensor", "torchvision.")))


def is_plain(tensor: Tensor) -> bool:
    """Whether torch's own kernels run on this tensor's own memory."""
    kind: Any = type(tensor)
    ordinary = leaves_ops_to_torch(kind)
    wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    # A device written in Python can only hold its data in a wrapper class.
    own = (ordinary and not wrapper) or tensor.device.type == _custom_device_type()
    exotic = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    return own and not exotic


def storage_key(tensor: Tensor) -> int:
    """Return a number that is equal for tensors that share a storage, while the storage lives."""
    return _storage_id(tensor) if _has_storage(tensor) else id(tensor)


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, so that all views of the first follow."""
    _swap_data_ptr(storage, other)


def tensor_without_data(
    kind: type[T], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, offset: int = 0
) -> T:
    """Make a tensor of a wrapper class that has a shape and a dtype, but no memory.

    The class has to answer for the tensor's device. Underneath, the device is meta: with any other,
    `y.data = x` would accept the tensor, and `y` would later read a null pointer.
    """
    autocast = _DispatchKeySet(_DispatchKey.AutocastCPU).add(_DispatchKey.AutocastCUDA)
    tensor = _make_wrapper_subclass(
        kind,
        shape,
        strides,
        offset,
        dtype=dtype,
        device=torch.device("meta"),
        dispatch_device=True,
        _extra_dispatch_keys=autocast,
    )
    _forbid_data_pointer(tensor)
    return tensor


def set_geometry(tensor: Tensor, like: Tensor) -> None:
    """Give a `tensor_without_data` another tensor's shape and strides."""
    with _without_torch_dispatch():
        tensor.as_strided_(like.shape, like.stride(), 0)


def mark_copy_on_write(tensor: Tensor) -> None:
    """Mark a tensor's memory until someone asks for a pointer that can write to it.

    The clone is dropped at once, so removing the mark copies nothing.
    """
    _lazy_clone(tensor.detach())


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse tensor's indices and values, without the sort that coalescing costs."""
    return tensor._indices(), tensor._values()


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, with as few kernels as torch can."""
    if targets:
        _foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    """Add each term to its target in place, with as few kernels as torch can."""
    _foreach_add_(list(targets), list(terms))


def sums(tensors: Sequence[Tensor], terms: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the sum of each tensor and its term, with as few kernels as torch can."""
    return _foreach_add(list(tensors), list(terms))


def storage_users(tensor: Tensor) -> int:
    """Return a count that grows with each other tensor that shares this one's storage."""
    return int(_storage_use_count(tensor.untyped_storage()._cdata))


def other_storage_users(tensor: Tensor) -> int:
    """Count the other tensors that use this one's storage."""
    return storage_users(tensor) - _users_of_a_single_tensor()


@functools.cache
def _users_of_a_single_tensor() -> int:
    with without_modes():
        return storage_users(torch.empty(1, device="cpu"))


def holders_of(tensor: Tensor) -> int:
    """Count what refers to a tensor in C++: its Python object, its views, and autograd's nodes."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def pytree_node(kind: type) -> Any:
    """Return the `flatten_fn` and `unflatten_fn` that torch's pytree has for a class, or None."""
    return _PYTREE_NODES.get(kind)

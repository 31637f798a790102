"""Versions, storages and subclasses of tensors."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils import _pytree

_C: Any = torch._C


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


raw_version: Callable[[Tensor], int] = attrgetter("_version")


def version_counter(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version counter, and keeps little of its memory alive."""
    if type(tensor) is Tensor:
        counter = tensor.detach()
    else:
        with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
            counter = Tensor.detach(tensor)
    if counter.nbytes > 4096 and not counter.is_meta:  # Less is not worth the time.
        counter.data = counter.new_empty(0)
    return counter


def own_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A tensor's attributes without the marks that Dynamo leaves on it."""
    return {name: value for name, value in attributes.items() if not name.startswith("_dynamo")}


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def alias(tensor: Tensor) -> Tensor:
    """A new leaf that needs a gradient and shares the memory and version counter of `tensor`."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().requires_grad_()
    leaf = Tensor._make_subclass(nn.Parameter, tensor, True)
    vars(leaf).update(vars(tensor))
    return leaf


def leaf_of(kind: type[Tensor], values: Tensor, requires_grad: bool) -> Any:
    """A new leaf of this class, with the memory and version counter of `values`."""
    return Tensor._make_subclass(kind, values, requires_grad)


def only_labels(kind: Any) -> bool:
    """Whether a class of tensors leaves all arithmetic to torch, as those of image libraries do."""
    if kind is Tensor or kind.__torch_function__ is _C._disabled_torch_function_impl:
        return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return bool(kind.__torch_function__.__module__.startswith(("torch._tensor", "torchvision.")))


def is_plain(tensor: Tensor) -> bool:
    """Whether torch's own kernels run on this tensor's own memory."""
    kind: Any = type(tensor)
    ordinary = only_labels(kind)
    wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    # A device written in Python can only hold its data in a wrapper class.
    own = (ordinary and not wrapper) or tensor.device.type == _C._get_privateuse1_backend_name()
    exotic = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    return own and not exotic


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, for as long as it lives."""
    return _C._storage_id(tensor) if _C._has_storage(tensor) else id(tensor)


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, so that all views of the first follow."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl


def tensor_without_data(
    kind: type[Any], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Any:
    """Its class answers for its device. Over any other device than meta, `y.data = x` would accept
    it and later read a null pointer."""
    autocast = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA)
    tensor = Tensor._make_wrapper_subclass(
        kind,
        shape,
        strides,
        dtype=dtype,
        device=torch.device("meta"),
        dispatch_device=True,
        _extra_dispatch_keys=autocast,
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def set_geometry(tensor: Tensor, like: Tensor) -> None:
    """Give a `tensor_without_data` another tensor's shape and strides."""
    with _C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), 0)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, without the sort that coalescing costs."""
    return tensor._indices(), tensor._values()


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(terms))


def sums(tensors: Sequence[Tensor], terms: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_add(list(tensors), list(terms))


def storage_users(tensor: Tensor) -> int:
    """Grows with each other tensor that shares this one's storage."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


def pytree_node(kind: type) -> Any:
    """The `flatten_fn` and `unflatten_fn` that torch's pytree knows for a class, or None."""
    return _pytree.SUPPORTED_NODES.get(kind)


map_tensors: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map

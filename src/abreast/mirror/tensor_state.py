"""The tensors of a model that are more than their values.

A *carrier* has Python state that a forward can read: a class of its own, or an attribute such as a
mask or a quantiser's scales. That state is watched like any object's, and the tensors in it are
weights too.

A *composite* has no dense memory of its own, since it is sparse or a wrapper subclass. It is no
weight. Its *components* are, and a worker builds it again around its copies of those. So a
quantised weight travels in its packed form.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.mirror.holders import Attributes, Contents, Sealed
from abreast.sharding.placement import ATTRIBUTE

ReduceValue = tuple[object, tuple[object, ...]]
"""A function and its arguments, as `__reduce__` returns them."""


class TensorAttributes(Attributes):
    """A carrier's class and attributes."""

    per_process = True  # A worker has one copy of each weight, for all models that hold it.

    def __reduce__(self) -> tuple[object, ...]:
        return TensorAttributes, (self.target,)

    def read(self) -> Contents:
        contents = torch_private.own_attributes(super().read())
        contents.pop(ATTRIBUTE, None)
        return contents


class Composite(Sealed):
    """The holder of a composite's shape, dtype and layout. Any change to those takes a new walk."""

    value: Tensor

    def mark(self) -> object:
        tensor = self.value
        with torch_private.without_modes():
            form = tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad
            if tensor.layout == torch.strided:
                return form, tensor.stride()
            components = torch_private.sparse_components(tensor)
            memory = [(torch_private.storage_key(x), x.shape) for x in components]
            return form, memory, _is_coalesced(tensor)


def has_own_class(tensor: Tensor) -> bool:
    """Whether a tensor's class is the script's or a library's, and so has to reach the workers."""
    return type(tensor).__module__.partition(".")[0] not in ("torch", "abreast")


def is_composite(tensor: Tensor) -> bool:
    """Whether a tensor is sparse or a wrapper, and frozen. One that is trained cannot be sent."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return torch_private.is_wrapper(tensor) and not tensor.requires_grad
    return tensor.layout in torch_private.SPARSE_LAYOUTS and not tensor.requires_grad


def recipe_for(tensor: Tensor, components: Sequence[Tensor]) -> ReduceValue:
    """Say how a worker builds a composite. Its `TensorAttributes` are filled in afterwards.

    Args:
        components: The components of a sparse tensor. Those of a wrapper are among its attributes.
    """
    with torch_private.without_modes():
        if tensor.layout != torch.strided:
            return _sparse, (components, tensor.layout, tensor.shape, _is_coalesced(tensor))
        # A worker may have another kind of device, which the components show.
        beside = (x for x in tree.tensors_held_by(tensor) if x.device == tensor.device)
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        return _wrapper, (type(tensor), *geometry, tensor.dtype, next(beside, tensor.device))


def _is_coalesced(tensor: Tensor) -> bool:
    return tensor.is_sparse and tensor.is_coalesced()


def _sparse(
    components: Sequence[Tensor], layout: torch.layout, shape: torch.Size, is_coalesced: bool
) -> Tensor:
    """Build a sparse tensor in the memory of its components, whose values may still be to come."""
    device = components[-1].device
    with warnings.catch_warnings(action="ignore"):  # Torch calls its compressed layouts a beta.
        if layout != torch.sparse_coo:
            starts, indices, values = components
            return torch.sparse_compressed_tensor(
                starts, indices, values, shape, layout=layout, device=device, check_invariants=False
            )
        indices, values = components
        return torch.sparse_coo_tensor(
            indices, values, shape, device=device, check_invariants=False, is_coalesced=is_coalesced
        )


def _wrapper(
    kind: type[Tensor],
    shape: torch.Size,
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    beside: Tensor | torch.device,
) -> Tensor:
    """Build a wrapper with no attributes yet, on the device that `beside` is or lies on."""
    device = beside.device if isinstance(beside, Tensor) else beside
    return torch_private.blank_wrapper(kind, shape, strides, offset, dtype, device)

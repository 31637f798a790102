"""Finds what belongs to frozen, quantised weights, so that it travels only once."""

from collections.abc import Sequence

from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tensor_state import TensorAttributes


def duplicates(tensors: Sequence[Tensor]) -> dict[int, int]:
    """Find the frozen tensors that are another's very memory, as an 8-bit layer keeps its codes.

    Returns, by the position of each, the position of the one that travels for both.
    """
    frozen = [i for i, x in enumerate(tensors) if not x.requires_grad and x.numel()]
    first: dict[object, int] = {}
    found = {}
    # A parameter outlasts the other tensors, so it is the one that travels.
    for i in sorted(frozen, key=lambda i: not isinstance(tensors[i], nn.Parameter)):
        x = tensors[i]
        memory = torch_private.storage_key(x), x.storage_offset(), x.shape, x.stride(), x.dtype
        if (other := first.setdefault((memory, x.is_conj(), x.is_neg()), i)) != i:
            found[i] = other
    return found


def storages_of_frozen_weights(snapshot: Snapshot) -> set[int]:
    """Find the storages of the scales, codes and indices that frozen weights keep.

    Other small tensors are taken for buffers, and are sent with every pass.
    """
    with_state = (x.target for x in snapshot.holders if type(x) is TensorAttributes)
    frozen = [x for x in with_state if not x.requires_grad]
    held = (x for tensor in frozen for x in tree.tensors_held_by(tensor))
    return {*map(torch_private.storage_key, held)} | storages_of_sparse(frozen)


def storages_of_sparse(tensors: Sequence[Tensor]) -> set[int]:
    """Find the storages of the indices and values of those tensors that are sparse."""
    sparse = (x for x in tensors if x.layout in torch_private.SPARSE_LAYOUTS)
    components = (x for tensor in sparse for x in torch_private.sparse_components(tensor))
    return {*map(torch_private.storage_key, components)}

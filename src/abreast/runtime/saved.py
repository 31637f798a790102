"""Finds the tensors that a replica's backward pass can still read.

The search visits the whole graph, so a steady step never makes it.
"""

import gc
import types
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.runtime.graph import nodes_behind
from abreast.runtime.replica import Replica
from abreast.runtime.stand_ins import is_bundle
from abreast.sharding.view import View

_NOT_ENTERED = (View, nn.Module, type, types.ModuleType, types.FrameType)


def held_by_backward(replica: Replica) -> list[Tensor]:
    """What autograd has saved, and what the model's own backward code refers to."""
    holders: list[object] = [replica.left, *(ref() for ref in replica.view.aliases.for_backward)]
    for node in nodes_behind(point.edge.node for point in replica.graph.points.values()):
        holders += torch_private.saved_by(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_bundle(node):
            own = vars(node).items()
            holders += [value for _, value in own if value is not replica.link]
    return [x for x in _tensors_in(holders) if id(x) not in replica.state.ids]


def free_unsaved_inputs(replica: Replica) -> None:
    """Drops the values of the inputs that the graph only holds as its leaves."""
    held = {*map(torch_private.storage_key, held_by_backward(replica))}
    for point in replica.graph.points.keys() & replica.inputs:
        leaf = replica.graph.points[point].leaf
        if leaf is not None and not leaf.is_sparse and torch_private.storage_key(leaf) not in held:
            leaf.data = leaf.new_empty(()).expand(leaf.shape)


def may_be_copy_of(tensor: Tensor, source: Tensor) -> bool:
    """Whether all of a tensor's values occur in another. A constant tensor shows nothing."""
    if tensor.dtype != source.dtype or tensor.is_sparse or tensor.numel() < 2:
        return False
    if tensor.is_complex():
        tensor, source = (torch.view_as_real(x.resolve_conj()) for x in (tensor, source))
    own, known = (x.detach().cpu().double().nan_to_num().unique() for x in (tensor, source))
    return len(own) >= min(2, len(known)) and bool(torch.isin(own, known).all())


def _tensors_in(holders: Iterable[object]) -> Iterator[Tensor]:
    pending, seen = [*holders], {}
    while pending:
        if id(value := pending.pop()) in seen or issubclass(type(value), _NOT_ENTERED):
            continue
        seen[id(value)] = value
        if issubclass(type(value), Tensor):
            yield value  # type: ignore[misc]
        elif type(value) is types.FunctionType:  # Its globals hold none of a call's tensors.
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            pending += gc.get_referents(value)

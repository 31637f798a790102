"""Finds the tensors that a replica's backward pass can still read.

The search visits the whole graph, so a steady step never makes it.
"""

import gc
import types
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.parameters.stand_ins import is_bundle
from abreast.runtime.replica.graph import nodes_behind
from abreast.runtime.replica.replica import Replica
from abreast.sharding.view import View

_NOT_ENTERED = (View, nn.Module, type, types.ModuleType, types.FrameType)
"""The search stops at these, since they lead to nearly every object in the process."""


def held_by_backward(replica: Replica) -> list[Tensor]:
    """List the tensors that autograd has saved, or that the model's backward code refers to."""
    referrers: list[object] = [replica.stored]
    referrers += [ref() for ref in replica.view.aliases.for_backward]
    for node in nodes_behind(
        endpoint.edge.node for endpoint in replica.graph.differentiable.values()
    ):
        referrers += torch_private.saved_by(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_bundle(node):
            referrers += [value for value in vars(node).values() if value is not replica.comm]
    return [x for x in _tensors_in(referrers) if id(x) not in replica.weights.positions]


def free_unsaved_inputs(replica: Replica) -> None:
    """Free the memory of each input that the graph holds only because it is a leaf."""
    held = {*map(torch_private.storage_key, held_by_backward(replica))}
    for endpoint in replica.graph.differentiable.keys() & replica.inputs:
        leaf = replica.graph.differentiable[endpoint].leaf
        if leaf is not None and not leaf.is_sparse and torch_private.storage_key(leaf) not in held:
            leaf.data = leaf.new_empty(()).expand(leaf.shape)


def has_copy_of(source: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether one of `tensors` may be a copy of a part of `source`, in any order or shape.

    That is so if all its values occur in `source`. A constant tensor counts only if `source` is
    constant too, since zeros or ones would match by chance.
    """
    alike = [x for x in tensors if x.dtype == source.dtype and not x.is_sparse and x.numel() > 1]
    if not alike:
        return False
    known = _comparable(source).unique()
    # Testing a single element of each tensor rules out nearly all of them cheaply.
    corners = torch.stack([x.detach()[(-1,) * x.dim()].to(source.device) for x in alike])
    for tensor in compress(alike, torch.isin(_comparable(corners), known).tolist()):
        own = _comparable(tensor).unique().to(source.device)
        if len(own) >= min(2, len(known)) and torch.isin(own, known).all():
            return True
    return False


def _comparable(tensor: Tensor) -> Tensor:
    """Convert a tensor to values that `unique` and `isin` accept and find equal to themselves."""
    return tensor.detach().real.float().nan_to_num()


def _tensors_in(referrers: Iterable[object]) -> Iterator[Tensor]:
    """Yield the tensors that can be reached from these objects."""
    pending = [*referrers]
    seen: dict[int, object] = {}  # Keeps each object alive, so that its id is not used again.
    while pending:
        value = pending.pop()
        if id(value) in seen or issubclass(type(value), _NOT_ENTERED):
            continue
        seen[id(value)] = value
        if issubclass(type(value), Tensor):
            yield value  # type: ignore[misc]
        elif type(value) is types.FunctionType:  # Its globals hold none of a call's tensors.
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        else:
            pending += gc.get_referents(value)

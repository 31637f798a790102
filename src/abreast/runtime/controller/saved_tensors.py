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


def held_by_backward(replica: Replica) -> list[Tensor]:
    """What autograd has saved, and what the model's own backward code refers to."""
    holders: list[object] = [replica.stored, *(ref() for ref in replica.view.aliases.for_backward)]
    for node in nodes_behind(endpoint.edge.node for endpoint in replica.graph.endpoints.values()):
        holders += torch_private.saved_by(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction) and not is_bundle(node):
            own = vars(node).items()
            holders += [value for _, value in own if value is not replica.link]
    return [x for x in _tensors_in(holders) if id(x) not in replica.weights.positions]


def free_unsaved_inputs(replica: Replica) -> None:
    """Drops the values of the inputs that the graph only holds as its leaves."""
    held = {*map(torch_private.storage_key, held_by_backward(replica))}
    for endpoint in replica.graph.endpoints.keys() & replica.inputs:
        leaf = replica.graph.endpoints[endpoint].leaf
        if leaf is not None and not leaf.is_sparse and torch_private.storage_key(leaf) not in held:
            leaf.data = leaf.new_empty(()).expand(leaf.shape)


def has_copy_of(source: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether some tensor has only values that occur in `source`. A constant one shows nothing."""
    alike = [x for x in tensors if x.dtype == source.dtype and not x.is_sparse and x.numel() > 1]
    if not alike:
        return False
    known = _comparable(source).unique()
    # One element rules out nearly all of them.
    corners = torch.stack([x.detach()[(-1,) * x.dim()].to(source.device) for x in alike])
    for tensor in compress(alike, torch.isin(_comparable(corners), known).tolist()):
        own = _comparable(tensor).unique().to(source.device)
        if len(own) >= min(2, len(known)) and torch.isin(own, known).all():
            return True
    return False


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.detach().real.float().nan_to_num()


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

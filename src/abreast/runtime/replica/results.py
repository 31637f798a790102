"""What a replica's forward returned, what it stored in the model, and which arguments it edited."""

import math
import re
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import Refusal, Remedy, Retry, setup_refusal
from abreast.mirror.holders import CLASS, Entries, Sealed
from abreast.mirror.origins import is_importable
from abreast.mirror.snapshot import Changes, Snapshot
from abreast.parameters.weights import Weights
from abreast.runtime.arguments import States, is_the_same_everywhere
from abreast.runtime.messages import Deferral
from abreast.runtime.replica.collect import LocalTensor
from abreast.runtime.replica.containers import Containers
from abreast.runtime.replica.editable import EditableInputs
from abreast.runtime.sealed_arguments import pickle_of
from abreast.sharding.placement import ATTRIBUTE, DATA, AnyPlacement, Shard, shape_of, shard_of
from abreast.sharding.view import View
from abreast.torch_private import storage_key
from abreast.transport.buckets import is_non_overlapping_and_dense

LARGE_BYTES = 1 << 20
"""A sharded output of this size may stay on its replicas."""


def stored_values(snapshot: Snapshot, changes: Changes) -> Iterator[object]:
    """Yield the values that a pass has stored in the model. Raises `Refusal` for some changes."""
    for index, contents in changes.items():
        holder = snapshot.holders[index]
        if not isinstance(holder, Sealed):
            keys = [key for key in snapshot.edits(index, contents) if key in contents]
            if isinstance(holder, Entries) and tree.flatten(keys).tensors:
                raise setup_refusal("starts to use tensors as the keys of a dict")
            yield from map(contents.__getitem__, keys)
        elif not isinstance(holder.value, Sealed.RESTORABLE):
            raise Refusal(f"it changes a {type(holder.value).__name__}, which cannot be put back")


class ForwardEdits(NamedTuple):
    """What a forward has edited in a replica's copy of the arguments."""

    containers: list[object]
    """The containers, arrays and sets that have changed."""
    inputs: EditableInputs | None
    """The tensors that it may have written to."""
    everything: list[object]
    """All objects that were among the arguments. New tensors are looked for in each of them, since
    a number that is set again can be a change on one replica and none on another."""

    @classmethod
    def find(
        cls, containers: Containers | None, inputs: EditableInputs | None
    ) -> "ForwardEdits | None":
        """Look at the arguments after the forward. Returns None if there is nothing to pass on."""
        changed = containers.edited() if containers else []
        if not (changed or inputs):
            return None
        return cls(changed, inputs, containers.objects if containers else [])

    @property
    def tensors(self) -> dict[int, Tensor]:
        """The editable tensors, by their positions among the arguments."""
        return self.inputs.tensors if self.inputs else {}


class Results:
    """What a forward has returned and stored, with its tensors in the same order on all replicas.

    Raises `Refusal` if home could not turn this into what one device gives.

    Args:
        inputs: This replica's tensors for the call's arguments.
        preexisting: The ids of other objects that were there before the call.
        changes: What the forward has stored in the model, or at least all that holds tensors.
        edited: What it has edited among its arguments.
    """

    def __init__(
        self,
        view: View,
        snapshot: Snapshot,
        weights: Weights,
        inputs: Sequence[Tensor],
        preexisting: Collection[int],
        value: object,
        changes: Changes,
        edited: ForwardEdits | None,
    ) -> None:
        self.value, self.changes, self.edited = value, changes, edited
        for index, contents in changes.items():
            if CLASS in snapshot.edits(index, contents):
                raise setup_refusal("changes the class of an object")
        stored = [*stored_values(snapshot, changes)]
        try:
            given_back = (edited.everything, edited.tensors) if edited else ()
            flat = tree.flatten((value, stored, *given_back), snapshot.watched)
            in_model = tree.flatten(stored, snapshot.watched) if stored else None
        except tree.TooDeep as error:
            raise Refusal(f"in what it returns, {error}") from None
        self.has_loss = False
        """Whether `worth_deferring` has found a floating-point scalar among the outputs."""
        self.stores_tensors = bool(in_model and in_model.tensors)
        if in_model and _has_new_model_parts(in_model, snapshot, weights):
            raise setup_refusal("creates or replaces parameters, modules or hooks")
        for other in flat.others:
            is_known = id(other) in snapshot.watched or id(other) in preexisting
            if not is_known and _may_hide_a_shard(other):
                what = type(other).__name__
                raise Refusal(f"it returns or stores a {what}, which may hide a part of the batch")
        if edited and edited.inputs:  # These come back as outputs.
            inputs = [x for i, x in enumerate(inputs) if i not in edited.tensors]
        given = {*map(id, inputs)}
        self.tensors = [
            x for x in flat.tensors if id(x) not in weights.positions and id(x) not in given
        ]
        """This replica's part of each output: a new tensor that is returned or stored."""
        self.of_arguments: dict[int, int] = {}
        """For each editable argument, by position: its position among the outputs."""
        if edited and edited.inputs:
            positions = {id(x): i for i, x in enumerate(self.tensors)}
            self.of_arguments = {i: positions.pop(id(x)) for i, x in edited.tensors.items()}
            other_outputs = [view.aliases.source(self.tensors[i]) for i in positions.values()]
            edited.inputs.check(other_outputs)
        self.storages = [*map(storage_key, self.tensors)]
        placements = map(view.placement, self.tensors)
        self.placements: list[AnyPlacement] = [p if type(p) is Shard else DATA for p in placements]
        self.states: States = {}
        for i, tensor in enumerate(self.tensors):
            if type(tensor) is not Tensor and torch_private.overrides_torch_dispatch(tensor):
                raise Refusal(f"it returns or stores a new {type(tensor).__name__}, a wrapper")
            if type(tensor) is not Tensor and torch_private.overrides_torch_function(type(tensor)):
                self.states[i] = tree.attributes_of_tensor(tensor)
            elif len(vars(tensor)) > 1 and tree.flatten(attributes_of(tensor)).tensors:
                raise Refusal("it returns a tensor with another tensor as an attribute")
        # A view of an argument has to be made from the script's tensor. Home can locate such a view
        # only if the argument was not cut before it was sent.
        of_inputs = {*map(storage_key, inputs)}
        if view.aliases.has_gathered_views or not of_inputs.isdisjoint(self.storages):
            for source in map(view.aliases.source, self.tensors):
                if shard_of(source) and storage_key(source) in of_inputs and source.numel():
                    raise Retry(Remedy.NO_CUTS)
        shards = [p if type(p) is Shard else () for p in self.placements]
        view.flow.use(self.tensors)
        # The vote shows whether all replicas agree on the outputs' placements and `requires_grad`.
        view.add_to_digest(hash((*shards, *(x.requires_grad for x in self.tensors))))

    def worth_deferring(self, beside_a_loss: bool, deferral: Deferral) -> list[int]:
        """Find the outputs that stay on the replicas, such as logits.

        Args:
            beside_a_loss: Whether all large ones do if there is a loss among the results.
        """
        if deferral.is_replay:
            return [*deferral.positions]
        self.has_loss = any(not x.dim() and x.is_floating_point() for x in self.tensors)
        chosen, least = deferral.positions, deferral.too_large
        if self.has_loss:
            chosen, least = (), LARGE_BYTES if beside_a_loss else math.inf
        if self.stores_tensors or self.edited or (not chosen and least == math.inf):
            return []
        return [
            i
            for i, (x, placement) in enumerate(zip(self.tensors, self.placements, strict=True))
            if is_large_shard(x, placement, LARGE_BYTES if i in chosen else least)
        ]

    def local_parts(self, positions: Iterable[int]) -> dict[int, LocalTensor]:
        """Return this replica's parts of some outputs, without their history."""
        return {i: LocalTensor(self.tensors[i].detach(), self.placements[i]) for i in positions}


def is_large_shard(part: Tensor, placement: AnyPlacement, least: float) -> bool:
    """Whether an output is a plain sharded tensor, and has so many bytes in all."""
    is_plain = type(placement) is Shard and type(part) is Tensor and part.layout == torch.strided
    return is_plain and shape_of(part).numel() * part.element_size() >= least


def _may_hide_a_shard(value: object) -> bool:
    """Whether an object that cannot be taken apart may have a replica's tensor in it."""
    has_no_tensors = isinstance(value, torch.Generator | types.ModuleType | re.Pattern)
    if has_no_tensors or type(value) is weakref.ref:
        return False
    return not (is_the_same_everywhere(value) or pickle_of(value))


def _has_new_model_parts(flat: tree.Flat, snapshot: Snapshot, weights: Weights) -> bool:
    """Whether the stored values include a parameter, a module or a hook that the model lacked."""
    if any(isinstance(x, nn.Parameter) and id(x) not in weights.positions for x in flat.tensors):
        return True
    kinds = nn.Module, types.FunctionType, types.MethodType
    callables = (other for other in flat.others if isinstance(other, kinds))
    return any(id(each) not in snapshot.watched and not is_importable(each) for each in callables)


def attributes_of(tensor: Tensor) -> dict[str, object]:
    """Return a tensor's Python attributes, without the one that holds its placement."""
    return {name: value for name, value in vars(tensor).items() if name != ATTRIBUTE}


def view_of(base: Tensor, like: Tensor, shape: Sequence[int], offset: int) -> Tensor:
    """Make a view of `base` with the strides of `like`, and with a history if `like` has one."""
    if torch_private.overrides_torch_function(type(base)):
        # The subclass is dropped here, since the commit gives each output its own class.
        with torch_private.without_subclasses(), torch.enable_grad():
            base = base.view_as(base)
    source = base if like.requires_grad else base.detach()
    with torch.enable_grad():
        return source.as_strided(shape, like.stride(), offset)


def is_view_of_whole_rows(view: Tensor, base: Tensor) -> bool:
    """Whether two shards lie in memory as their whole tensors would, but for having fewer rows."""
    view_shard, base_shard = shard_of(view), shard_of(base)
    if view_shard is None or base_shard is None:
        return False
    for tensor, shard in (view, view_shard), (base, base_shard):
        if shard.outer != 1 or tensor.shape[shard.dim] < 2:
            return False
        if tensor.stride(shard.dim) * tensor.shape[shard.dim] != base.numel():
            return False
    view_row, base_row = view.stride(view_shard.dim), base.stride(base_shard.dim)
    sizes = zip(view_shard.sizes, base_shard.sizes, strict=True)
    covers_the_same = all(own * view_row == of_base * base_row for own, of_base in sizes)
    return covers_the_same and view.storage_offset() < view_row


def fills_its_storage(tensor: Tensor) -> bool:
    """Whether a tensor's elements cover each byte of its storage exactly once."""
    return (
        tensor.layout == torch.strided
        and tensor.nbytes == tensor.untyped_storage().nbytes()
        and is_non_overlapping_and_dense(tensor)
    )


def comes_from(view: Tensor, base: Tensor, *, strictly: bool = False) -> bool:
    """Whether the gradient of `view` passes through `base`, which has the same memory.

    A view that needs no gradient counts too. With `strictly` it does only if `base` needs one.
    """
    if not view.requires_grad:
        return base.requires_grad or not strictly
    node = view.grad_fn
    while node is not None and len(node.next_functions) == 1:
        node, number = node.next_functions[0]
        if node is base.grad_fn and number == base.output_nr:
            return node is not None
    return False

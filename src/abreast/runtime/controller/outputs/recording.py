"""Records the script's torch calls on deferred outputs, and puts them together as a recipe.

Calls are recorded as the script wrote them, above autograd and autocast, since the view's rules
are for that level. Each call also runs on home, where its aten ops give lazy results.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from abreast import torch_private
from abreast.mirror.settings import Modes
from abreast.runtime import recipes
from abreast.runtime.controller.outputs.lazy import RemoteOutput
from abreast.runtime.controller.outputs.tensor import Deferred, LazyResults, using
from abreast.runtime.recipes import Recipe, RecipeStep, StepInput, map_leaves
from abreast.runtime.turns import this_thread
from abreast.sharding.operands import map_result, operands
from abreast.sharding.ops.losses import lost_weight
from abreast.sharding.torch_functions import Args, Function, Kwargs, is_in_place, name_of

LONGEST_RECIPE = 48
"""A longer chain of calls is not recorded, and so brings its outputs home."""
_CONSTANTS = (
    *(type(None), type(...), bool, int, float, str, np.number, torch.Size),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_STARTS_A_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_WATCHES_A_GRADIENT = {"register_hook", "retain_grad", "grad_fn"}


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the script's own that a recorded call reads, and a copy from that moment."""

    given: Tensor
    copy: Tensor


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One torch call whose results have no values yet."""

    step: RecipeStep
    inputs: Sequence["Provenance | Operand"]
    result_count: int
    length: int
    """The number of calls on the longest way from an output to this one."""


class Provenance(NamedTuple):
    """Says how a `Deferred` comes about: it is an output, or one result of a recorded call."""

    maker: RemoteOutput | RecordedCall
    result: int = 0


class Recorded(NamedTuple):
    """A recipe, with the outputs and the operands that it reads."""

    recipe: Recipe
    origins: Sequence[RemoteOutput]
    operands: Sequence[Operand]

    @classmethod
    def ending_in(cls, last: RecordedCall) -> "Recorded":
        """Put a call and all those that it depends on in order."""
        origins: dict[RemoteOutput, None] = {}
        operands: dict[Operand, None] = {}
        calls: dict[RecordedCall, None] = {}
        _collect(last, origins, operands, calls)
        # A recipe numbers its tensors: the outputs, the operands, and then each call's results.
        given = (*origins, *operands)
        first_number: dict[object, int] = {each: i for i, each in enumerate(given)}
        count = len(given)
        for call in calls:
            first_number[call] = count
            count += call.result_count

        def number(source: Provenance | Operand) -> int:
            if isinstance(source, Operand):
                return first_number[source]
            return first_number[source.maker] + source.result

        recipe = Recipe(
            positions=[origin.position for origin in origins],
            steps=[call.step for call in calls],
            inputs=[[*map(number, call.inputs)] for call in calls],
        )
        return cls(recipe, [*origins], [*operands])


def _collect(
    call: RecordedCall,
    origins: dict[RemoteOutput, None],
    operands: dict[Operand, None],
    calls: dict[RecordedCall, None],
) -> None:
    """Add what a call depends on to these ordered sets, and then the call."""
    for each in call.inputs:
        if isinstance(each, Operand):
            operands[each] = None
        elif isinstance(each.maker, RemoteOutput):
            origins[each.maker] = None
        elif each.maker not in calls:
            _collect(each.maker, origins, operands, calls)
    calls[call] = None


class Keeper(Protocol):
    """What a `Deferred` needs of the object that keeps a call's outputs on the replicas."""

    def is_small(self, results: Sequence[Tensor], origins: Sequence[RemoteOutput]) -> bool:
        """Whether these results should come home now, and not stay lazy."""

    def compute(self, recorded: Recorded, results: Sequence[Deferred]) -> Sequence[Tensor]:
        """Return plain tensors for the lazy results of a recipe."""


class Recordable(Deferred):
    """A `Deferred` that the replicas could compute, so that a recipe may read it."""

    keeper: "weakref.ref[Keeper]"
    provenance: Provenance

    @staticmethod
    def promote(tensor: Deferred, keeper: Keeper, provenance: Provenance) -> None:
        """Turn a `Deferred` into a `Recordable`, in place."""
        tensor.__class__ = Recordable
        vars(tensor).update(keeper=weakref.ref(keeper), provenance=provenance)

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _handle(func, types, args, kwargs or {})


@torch_private.outside_compiler
def _handle(func: Function, types: Sequence[type], args: Args, kwargs: Kwargs) -> object:
    """Run one torch call on a `Recordable`: as a step of a recipe, if it can be one."""
    if func is F.l1_loss and "weight" not in kwargs:
        kwargs = kwargs | lost_weight()
    starts_a_backward = any(func is each for each in _STARTS_A_BACKWARD)
    has_other_subclass = not {Recordable, Tensor}.issuperset(types)
    if starts_a_backward or has_other_subclass:
        # Other subclasses have to see this call, or the calls that it leads to. So subclasses stay
        # switched on, and these tensors must not lead back here.
        for tensor in operands((args, [*kwargs.values()])):
            if isinstance(tensor, Deferred):
                tensor.stop_recording()
        return func(*args, **kwargs)
    with torch_private.without_subclasses():
        if func in recipes.NUMBERS and _may_record():
            return _record(func, args, kwargs)
        if args and isinstance(first := args[0], Recordable):
            # The hooks of an output itself are known to its chain.
            is_output = isinstance(first.provenance.maker, RemoteOutput)
            watches_gradient = not is_output and name_of(func) in _WATCHES_A_GRADIENT
            if watches_gradient or is_in_place(func):
                first.mark_watched()
        return func(*args, **kwargs)


def _may_record() -> bool:
    """Whether the replicas would run this thread's calls as the thread itself does."""
    if this_thread.splitting_is_off or torch_private.in_backward():
        return False
    return torch_private.transformed() is None


def _record(func: Function, args: Args, kwargs: Kwargs) -> object:
    """Make a call's lazy results, and have the replicas compute them if they are small."""
    tensors = operands((args, [*kwargs.values()]))
    usable = [x for x in tensors if _is_usable(x)]
    # A recipe reads the outputs of one call only. Those of any other become operands, which get no
    # gradient, so a tensor that needs one decides which call that is.
    lead = max(usable, key=lambda x: x.requires_grad, default=None)
    if not isinstance(lead, Recordable) or (keeper := lead.keeper()) is None:
        return func(*args, **kwargs)
    home = lead.device
    inputs: list[Provenance | Tensor] = []

    def as_in_the_step(value: object) -> object:
        if isinstance(value, Recordable) and _is_usable(value) and value.keeper() is keeper:
            inputs.append(value.provenance)
        elif isinstance(value, Tensor) and _can_be_sent(value, home):
            inputs.append(value)
        elif _is_constant(value):
            return value
        else:
            raise _NotRecordable
        return StepInput(len(inputs) - 1)

    try:
        step_args, step_kwargs = map_leaves((args, kwargs), as_in_the_step)
    except _NotRecordable:
        return func(*args, **kwargs)
    step = RecipeStep(recipes.NUMBERS[func], step_args, step_kwargs, Modes.here(home))
    makers = [x.maker for x in inputs if isinstance(x, Provenance)]
    length = 1 + max((x.length for x in makers if isinstance(x, RecordedCall)), default=0)
    if length > LONGEST_RECIPE:
        return func(*args, **kwargs)
    lazy_results = LazyResults(home)
    # The copies come first, since they fetch the outputs of other calls.
    sources = [
        x if isinstance(x, Provenance) else Operand(x, lazy_results.keep_copy(x)) for x in inputs
    ]
    with using(lazy_results):
        value = func(*args, **kwargs)
    results = operands(value)
    new = [x for x in results if isinstance(x, Deferred) and not any(x is y for y in tensors)]
    if not new or len(new) < len(results) or not all(map(_is_untouched, new)):
        return value
    call = RecordedCall(step, sources, len(new), length)
    origins = [*dict.fromkeys(origin for x in new if x.thunk for origin in x.thunk.origins)]
    if all(map(lazy_results.has_allocated, new)) and keeper.is_small(new, origins):
        plain = iter(keeper.compute(Recorded.ending_in(call), new))
        return map_result(value, lambda _: next(plain))
    for i, result in enumerate(new):
        Recordable.promote(result, keeper, Provenance(call, i))
    return value


class _NotRecordable(Exception):
    """A call has an argument that a recipe cannot hold."""


def _is_untouched(tensor: Deferred) -> bool:
    """Whether a tensor stems only from outputs that are on the replicas, and unwatched."""
    if tensor.thunk is None or not tensor.thunk.origins:
        return False
    return all(origin.is_held and not origin.is_watched for origin in tensor.thunk.origins)


def _is_usable(tensor: Tensor) -> bool:
    """Whether the replicas' own version of a tensor has its values and its history."""
    if not isinstance(tensor, Recordable) or not _is_untouched(tensor):
        return False
    # After `detach().requires_grad_()` the gradient has to arrive at the script's own leaf.
    return not (tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled())


def _can_be_sent(tensor: Tensor, home: torch.device) -> bool:
    """Whether a tensor of the script's own can be an operand, which gets no gradient."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return False
    is_plain = isinstance(tensor, Deferred) or torch_private.is_plain(tensor)
    is_dense = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    is_cpu_scalar = tensor.is_cpu and tensor.dim() == 0
    return is_plain and is_dense and (tensor.device == home or is_cpu_scalar)


def _is_constant(value: object) -> bool:
    if isinstance(value, slice):
        return all(map(_is_constant, (value.start, value.stop, value.step)))
    return isinstance(value, _CONSTANTS)

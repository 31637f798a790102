"""Recipes: the torch calls that lead from a call's deferred outputs to a small result.

The controller records them as the script makes them, and every replica then runs them under a view.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.mirror.settings import Modes
from abreast.sharding.operands import operands
from abreast.sharding.torch_functions import Args, Function, Kwargs, functions, is_in_place

_OPERATORS = "add sub mul div truediv pow and or xor"
_NAMES = """
    bfloat16 bool byte double float half int long to type type_as contiguous data detach

    view reshape flatten unflatten squeeze unsqueeze permute transpose movedim swapaxes t T mT
    expand broadcast_to __getitem__ narrow select chunk split unbind gather take_along_dim

    abs add clamp clamp_max clamp_min clip div exp expm1 log log1p log2 maximum minimum masked_fill
    mul nan_to_num neg pow reciprocal round rsqrt sign sqrt square sub tanh where xlogy
    sigmoid logsigmoid log_sigmoid relu softplus softmax log_softmax normalize cosine_similarity
    eq ne lt le gt ge isfinite isinf isnan logical_and logical_not logical_or
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __neg__ __abs__ __invert__

    sum nansum mean nanmean var std norm linalg.norm linalg.vector_norm logsumexp count_nonzero
    all any max min amax amin argmax argmin topk

    cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss
    binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss hinge_embedding_loss
    multi_margin_loss multilabel_soft_margin_loss cosine_embedding_loss
""" + " ".join(f"__{form}{name}__" for name in _OPERATORS.split() for form in ("", "r"))
"""Casts, reshapes and slices; pointwise ops; reductions; losses. None draws or writes. `clone` is
left out, since it is the way to get a tensor with storage."""

_FUNCTIONS = [each for each in dict.fromkeys(functions(_NAMES)) if not is_in_place(each)]
NUMBERS: dict[Function, int] = {function: i for i, function in enumerate(_FUNCTIONS)}
"""The functions that a recipe may call. Messages name them by number, since not all can be
pickled."""


@dataclass(frozen=True)
class StepInput:
    """Stands for a tensor among a step's arguments. It is that step's input with this index."""

    index: int


class RecipeStep(NamedTuple):
    """One torch call of a recipe, with a `StepInput` for each tensor."""

    function: int
    args: Args
    kwargs: Kwargs
    modes: Modes


class Recipe(NamedTuple):
    """Some torch calls, whose tensors are numbered: the outputs, the operands, and all results.

    An *operand* is a tensor of the script's own, such as the labels.
    """

    positions: Sequence[int]
    """The deferred outputs that it reads, by their positions in the call's results."""
    steps: Sequence[RecipeStep]
    inputs: Sequence[Sequence[int]]
    """For each step: the numbers of its tensors."""

    @property
    def functions(self) -> tuple[int, ...]:
        return tuple(step.function for step in self.steps)

    def run(
        self,
        given: Iterable[Tensor],
        home: torch.device,
        device: torch.device,
        view: AbstractContextManager[object],
    ) -> list[Tensor]:
        """Run the steps on the outputs and the operands, and return the last step's results."""
        tensors = dict(enumerate(given))
        count = len(tensors)
        results: list[Tensor] = []
        last_uses = {number: i for i, numbers in enumerate(self.inputs) for number in numbers}
        for i, (step, numbers) in enumerate(zip(self.steps, self.inputs, strict=True)):
            results.clear()  # Only `tensors` may keep an earlier step's results alive.
            args, kwargs = _filled(step, [tensors[number] for number in numbers])
            with step.modes.entered(home, device), view:
                value = _FUNCTIONS[step.function](*args, **kwargs)
            results = operands(value)
            tensors.update(enumerate(results, count))
            count += len(results)
            # One device would free each intermediate tensor as early.
            tensors = {key: x for key, x in tensors.items() if last_uses.get(key, i) > i}
            del args, kwargs, value
        return results


def map_leaves(value: Any, change: Callable[[Any], object]) -> Any:
    """Copy a torch call's nested tuples, lists and keywords, with each other value changed."""
    if type(value) is dict:
        return {name: map_leaves(item, change) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([map_leaves(item, change) for item in value])
    return change(value)


def _filled(step: RecipeStep, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
    """Return a step's arguments, with a tensor in place of each `StepInput`."""

    def fill(value: object) -> object:
        return tensors[value.index] if type(value) is StepInput else value

    return map_leaves((step.args, step.kwargs), fill)

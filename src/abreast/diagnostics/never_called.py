"""Warns when a parallelized model is never called, while the script trains without it.

A model that has not been called *yet* is no mistake. So there has to be a sign that training has
begun: the steps of an optimizer, or the calls of another model like it.
"""

import gc
import weakref
from collections import Counter
from types import FrameType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from abreast import torch_private
from abreast.api import lookup, parallelized_models
from abreast.dispatch import plain_calls
from abreast.errors import script_line, warn

STEPS = 3
"""After this many steps without a call of the model, it counts as bypassed."""

_ANOTHER_MODEL = (
    "The script runs another model, such as a copy or one that a library has rebuilt. Parallelize "
    "that one, or start the script with `abreast run`, which finds it."
)
_ONLY_ITS_WEIGHTS = (
    "Its weights are trained, but are used without a call of it or of a part. Write model(x) in "
    "place of model.forward(x), or name the method in parallelize(model, methods=[...])."
)

_uncalled: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
"""The models that are watched, each with the line that has parallelized it."""
_steps: weakref.WeakKeyDictionary[Optimizer | nn.Module, int] = weakref.WeakKeyDictionary()
"""The steps of each optimizer, and the calls of each plain module that is like a watched model."""
_optimizer_hook: RemovableHandle | None = None


def watch(model: nn.Module) -> None:
    """Watch a model that has just been parallelized, until its first call."""
    _uncalled[model] = script_line()
    _steps.clear()
    update_hooks()


def update_hooks() -> None:
    """Keep the two process-wide hooks only while they are of use. A steady step has neither."""
    global _optimizer_hook
    is_waiting = bool(_still_uncalled())
    if is_waiting and _optimizer_hook is None:
        _optimizer_hook = register_optimizer_step_post_hook(_after_step)
    elif _optimizer_hook is not None and not is_waiting:
        _optimizer_hook.remove()
        _optimizer_hook = None
    # Watching plain calls changes `nn.Module`. For a model in use that would be a change of its
    # Python state, after which the model is sent to the workers again.
    if is_waiting and not _any_was_called():
        plain_calls.watch(_before_plain_call)
    else:
        plain_calls.unwatch(_before_plain_call)


def _was_called(model: nn.Module) -> bool:
    parallel = lookup(model)
    return parallel is not None and parallel.ledger.was_called


def _any_was_called() -> bool:
    return any(map(_was_called, parallelized_models()))


def _still_uncalled() -> list[nn.Module]:
    """Stop watching the models that have been called or released, and list the others."""
    for model in [*_uncalled]:
        if lookup(model) is None or _was_called(model):
            del _uncalled[model]
    return [*_uncalled]


def _count_step(stepped: Optimizer | nn.Module) -> bool:
    """Count an optimizer's step or a plain model's call. Returns True for number `STEPS` only."""
    _steps[stepped] = steps = _steps.get(stepped, 0) + 1
    if steps == STEPS:
        gc.collect()  # A model that the script has dropped may live on in a cycle.
    return steps == STEPS


def _before_plain_call(module: nn.Module, caller: FrameType) -> None:
    """Warn if a module is like a model that is never called, and is called in its place."""
    if not _uncalled:
        update_hooks()
    elif any(_is_alike(module, model) for model in _uncalled) and _count_step(module):
        for model in _still_uncalled():
            if _is_alike(module, model) and not _any_was_called():
                _warn(model, _ANOTHER_MODEL)
        update_hooks()


def _is_alike(module: nn.Module, model: nn.Module) -> bool:
    """Whether a module may be a copy of a model, or the model made anew."""
    if type(module) is not type(model):
        return False
    # A class such as `Sequential` says nothing, so there the weights have to agree too.
    is_torchs = type(model).__module__.startswith("torch.")
    return not is_torchs or _shapes([*module.parameters()]) == _shapes([*model.parameters()])


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Warn if an optimizer is training without a parallelized model being called."""
    if torch.compiler.is_compiling() or not _uncalled or not _count_step(optimizer):
        return
    trained = [weight for group in optimizer.param_groups for weight in group["params"]]
    trains_a_plain_model = not any(_holds(model, trained) for model in parallelized_models())
    for model in _still_uncalled():
        if _any_was_called():
            # The uncalled model may be for later, unless a copy of it is trained in its place.
            if trains_a_plain_model and _shapes(trained) == _shapes([*model.parameters()]):
                _warn(model, _ANOTHER_MODEL)
        elif trains_a_plain_model:
            _warn(model, _ANOTHER_MODEL)
        # A compiled graph without breaks calls the model unseen, which has a warning of its own.
        elif _holds(model, trained) and not torch_private.graphs_compiled():
            _warn(model, _ONLY_ITS_WEIGHTS)


def _holds(model: nn.Module, weights: list[Tensor]) -> bool:
    return not {*map(id, weights)}.isdisjoint(map(id, model.parameters()))


def _shapes(weights: list[Tensor]) -> Counter[torch.Size]:
    return Counter(x.shape for x in weights if not nn.parameter.is_lazy(x))


def _warn(model: nn.Module, cause: str) -> None:
    warn(
        f"{type(model).__name__} was parallelized at {_uncalled.pop(model)}, but has not been "
        f"called in {STEPS} steps, so it shares no work. {cause}"
    )

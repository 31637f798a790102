"""Finds the script's optimizers, and runs just before each of their updates.

A step hook is too early for that: other hooks and the step's closure come after it, and Lightning
runs the whole forward and backward in that closure. So the hook gives the step a closure of its
own, which calls the script's first.
"""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from abreast import torch_private
from abreast.balancing.ledger import StepPath
from abreast.errors import warn
from abreast.optim import accumulation, router, sharded_state, update
from abreast.optim.remote_tensor import SpreadTensors, bring_home, by_source, reduce_all, slots_in
from abreast.optim.replicated import RepeatedSteps
from abreast.optim.router import Router
from abreast.optim.sharded import ShardedSteps
from abreast.pool import interrupts
from abreast.runtime.controller.outputs import deferred
from abreast.runtime.turns import exclusive, this_thread

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_repeated: weakref.WeakKeyDictionary[Optimizer, RepeatedSteps] = weakref.WeakKeyDictionary()
_sharded: weakref.WeakKeyDictionary[Optimizer, ShardedSteps] = weakref.WeakKeyDictionary()


class _Outcome(NamedTuple):
    """What has become of one step."""

    path: StepPath
    wants_all_reduce: bool = False
    """Whether the workers should get the next gradients."""
    reason: str | None = None
    """Why the weights have to be sent, now or at an earlier step."""


@functools.cache
def watch_optimizers() -> RemovableHandle:
    """Install the step hook, for the rest of the process."""
    atexit.register(_rescue_at_exit)
    return register_optimizer_step_pre_hook(_before_step)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Arguments | None:
    if torch.compiler.is_compiling() or this_thread.splitting_is_off:
        return None
    closures = [*args[1:], *kwargs.values()]
    if update.why_unknown(optimizer) or len(closures) > 1 or kwargs.keys() - {"closure"}:
        _before_update(optimizer, workers_may_step=False)
        return None
    if not any(closures) and not torch_private.has_step_hooks_after(optimizer, watch_optimizers()):
        _before_update(optimizer, workers_may_step=True)
        return None

    def closure() -> object:
        loss = closures[0]() if any(closures) else None
        _before_update(optimizer, workers_may_step=True)
        return loss

    return args[:1], {"closure": closure}


def _before_update(optimizer: Optimizer, *, workers_may_step: bool) -> None:
    """Have the replicas take their part in a step, and fetch what home's own update needs."""
    deferred.before_update(is_imminent=workers_may_step)
    if not (router.routers or _sharded):
        return
    routers = [
        x for x in router.routers if x.bucketed and _updates(optimizer, x.bucketed.ids_in_call)
    ]
    if not routers and optimizer not in _sharded:
        return
    try:
        _step_on_replicas(optimizer, routers, workers_may_step=workers_may_step)
    except BaseException:  # As from a postponed Ctrl-C. The step's post-hooks will not run.
        _after_sharded_step(optimizer)
        raise


def _updates(optimizer: Optimizer, weight_ids: set[int]) -> bool:
    """Whether any of these weights is among an optimizer's parameters."""
    return not weight_ids.isdisjoint(map(id, update.parameters_of(optimizer)))


def _step_on_replicas(
    optimizer: Optimizer, routers: Sequence[Router], *, workers_may_step: bool
) -> None:
    with exclusive(), torch.no_grad():
        for each in routers:
            each.before_step()
        if accumulation.unfinished:
            reduce_all(slots_in(weight.grad for weight in update.parameters_of(optimizer)))
        shards = optimizer in _sharded or any(each.shard_optimizer for each in routers)
        reason = update.why_unknown(optimizer) or _why_not(optimizer, routers, shards=shards)
        outcome = _Outcome(StepPath.HOME, reason=reason)
        if workers_may_step and reason is None:
            outcome = (_shard if shards else _repeat)(optimizer, routers)
        if shards:
            _bring_home(optimizer, for_good=not any(each.shard_optimizer for each in routers))
        _note_step(routers, outcome)


def _why_not(optimizer: Optimizer, routers: Sequence[Router], *, shards: bool) -> str | None:
    """Say what rules out the workers' part in the steps of a known optimizer, if anything does."""
    if not shards:
        if all(each.pool.launcher.same_gpu_model for each in routers):
            return None
        return "the devices are of different kinds, and would round differently"
    if type(optimizer) not in update.ELEMENTWISE:
        return f"{type(optimizer).__name__} needs each weight whole"
    if any(len({x.type for x in each.pool.devices}) > 1 for each in routers):
        return "the devices are of different types"
    return None


def _repeat(optimizer: Optimizer, routers: Sequence[Router]) -> _Outcome:
    """Have the workers take the whole step too, if they can."""
    if (steps := _repeated.get(optimizer)) is None:
        steps = _repeated[optimizer] = RepeatedSteps()
    gradients = [each.all_reduced for each in routers if each.all_reduced]
    path = StepPath.REPEATED if steps.step(optimizer, gradients) else StepPath.HOME
    return _Outcome(path, wants_all_reduce=not steps.is_paused, reason=steps.reason)


def _shard(optimizer: Optimizer, routers: Sequence[Router]) -> _Outcome:
    """Have each replica take the step for its own chunks, if it can."""
    if (steps := _sharded.get(optimizer)) is None:
        steps = _sharded[optimizer] = ShardedSteps(optimizer)
        torch_private.register_first_step_post_hook(optimizer, _after_sharded_step)
    selection = update.with_gradients(optimizer)
    is_sharded = steps.step(
        optimizer, selection, [each for each in routers if each.shard_optimizer]
    )
    return _Outcome(StepPath.SHARDED if is_sharded else StepPath.HOME)


def _after_sharded_step(optimizer: Optimizer, *_: object) -> None:
    if (steps := _sharded.get(optimizer)) is not None:
        steps.show_gradients()


def _bring_home(optimizer: Optimizer, *, for_good: bool) -> None:
    """Fetch the gradients and the state of the weights that the optimizer steps itself.

    Args:
        for_good: The state will not be sharded again, and so gets ordinary tensors.
    """
    weights = [weight for _, weight in update.with_gradients(optimizer)]
    states = [x for x in map(optimizer.state.get, weights) if isinstance(x, dict)]
    bring_home(slots_in(x.grad for x in weights) + sharded_state.slots_in_states(states))
    if for_good:
        for state in states:
            sharded_state.make_plain(state)


def _note_step(routers: Sequence[Router], outcome: _Outcome) -> None:
    """Tell the routers what their next passes should do, and the report what this step did."""
    path, wants_all_reduce, reason = outcome
    for each in routers:
        # Of several optimizers for one model, any that workers repeat needs the all-reduce.
        is_wanted_by_another = each.wants_all_reduce and not each.has_new_pass
        each.wants_all_reduce = wants_all_reduce or is_wanted_by_another
        each.has_new_pass = False
        if each.all_reduced and each.all_reduced.are_used_up:
            each.all_reduced = None  # The workers free their gradients.
    for ledger, shards in {id(x.ledger): (x.ledger, x.shard_optimizer) for x in routers}.values():
        if shards and reason and reason != ledger.steps.reason:
            warn(f"shard_optimizer=True saves no memory, since {reason}.")
        ledger.steps.note_step(path, reason)


def release(model: nn.Module) -> None:
    """Take the optimizers of a model off the workers, since it is becoming a plain model."""
    ids = {*map(id, model.parameters())}
    for optimizer in [x for x in (*_repeated, *_sharded) if _updates(x, ids)]:
        _repeated.pop(optimizer, None)
        with exclusive():
            for source in by_source(sharded_state.slots_in_states(optimizer.state.values())):
                source.rescue()


def rescue_all() -> None:
    """Fetch all that only the workers have, before they are ended on purpose."""
    for each in accumulation.unfinished:
        if not each.replicas.are_lost:
            each.reduce()
    _rescue_shards()


def _rescue_shards() -> None:
    for held in interrupts.irreplaceable:
        if isinstance(held, SpreadTensors):
            held.rescue()


def _rescue_at_exit() -> None:
    """Fetch the sharded tensors, since an exit handler that runs later may save a checkpoint."""
    if interrupts.would_lose_data():
        with contextlib.suppress(RuntimeError), exclusive():  # Such a handler gets its own error.
            _rescue_shards()

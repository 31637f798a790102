"""Has the workers repeat the optimizer's step, so that no weights need to be sent.

After an all-reduce every replica has the gradients. Workers get the edits that the script has made
to them since, and this step's hyperparameters, and run torch's own optimizer on their own copies.
Home steps as it always does, and remains the only replica whose state counts.

All of that is a guess at what home does. The weights' checksums decide at the next vote (see
`parameters.freshness`), so a wrong guess costs a repeated forward, and never a number.
"""

import functools
import logging
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.mirror.copies import TENSORS
from abreast.optim.replicas import Replicas, dumps
from abreast.optim.replicated_gradients import ReplicatedGradients, WorkerStep
from abreast.optim.update import OptimizerUpdate, State, UpdateInput, parameters_of
from abreast.parameters import freshness
from abreast.parameters.freshness import StepCheck
from abreast.parameters.store import store_of
from abreast.pool import Session, Worker, WorkerLost, WorkerTable
from abreast.pool.session import is_oom
from abreast.retries import BackOff
from abreast.runtime import worker
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.messages import Vote, unpickled
from abreast.transport import Spec
from abreast.transport.buckets import Bucket

log = logging.getLogger("abreast")

MISSES_ALLOWED, STEPS_TO_FORGIVE = 2, 50
"""A *miss* is a step that the workers could not repeat, or repeated with another result. It costs a
broadcast of the weights and the state, so after this many the workers pause."""
FIRST_PAUSE = 100

STATES = WorkerTable[dict[int, State]]("optimizer states")
"""For each optimizer: the state of each weight, by the key of that weight's copies."""

_WEIGHTS_DIFFER = (
    "the workers' weights differed from home's after the step. The script edits weights, gradients "
    "or the optimizer's state in a way that workers do not see, as through `.data`"
)
_GRADIENTS_EDITED = (
    "the gradients were changed after the backward, by something other than torch's own clipping "
    "or GradScaler"
)
_NOT_ALL_REDUCED = "the workers did not have the whole gradients, as when weights have hooks"
_NO_ROOM = "a worker has no room for the optimizer's state"


class _WorkerState(NamedTuple):
    """What home knows of the workers' copy of an optimizer's state."""

    replicas: Replicas
    entry: RemoteHandle
    state_id: int
    """The id of `optimizer.state`, which `load_state_dict` replaces."""
    current: set[int]
    """The weights whose state the workers have, by the keys of their `WorkerCopies`."""
    keys: dict[int, int]
    """By the id of each weight: the key under which its state was sent."""

    def has_same_copies(self, step: WorkerStep) -> bool:
        """False if a weight has got new memory, and with it new copies that have no state."""
        keys, weights = [*step.stepped.by_key], step.stepped.by_key.values()
        return [*map(self.keys.get, map(id, weights), keys)] == keys


class RepeatedSteps:
    """The workers' side of one optimizer, as home directs it."""

    def __init__(self) -> None:
        self.reason: str | None = None
        """Why workers have last not repeated a step."""
        self._on_workers: _WorkerState | None = None
        self._check = StepCheck()
        self._misses = self._steps_since_miss = 0
        self._pause = BackOff(FIRST_PAUSE, factor=4)

    @property
    def is_paused(self) -> bool:
        return self._pause.calls_left > 0

    def step(self, optimizer: Optimizer, gradients: Sequence[ReplicatedGradients]) -> bool:
        """Start the step on the workers, just before home takes it. Returns False if it cannot."""
        if self._check.has_failed:
            self._miss(_WEIGHTS_DIFFER)
        if self._pause.count_down():
            return False
        known = self._on_workers
        if known and (known.replicas.are_lost or known.state_id != id(optimizer.state)):
            self._on_workers = None
        steps = self._usable(optimizer, [each for each in gradients if not each.replicas.are_lost])
        if not steps or self.is_paused:
            return False
        replicas = next(iter(steps)).replicas
        try:
            self._repeat(replicas, optimizer, steps)
        except WorkerLost:
            return False
        except Exception as error:
            if is_oom(error):
                self._stop(_NO_ROOM)
            elif isinstance(error, pickle.PickleError | TypeError | AttributeError):
                self._stop(f"the optimizer's settings or state cannot be sent ({error})")
            else:
                raise
            return False
        self._steps_since_miss += 1
        if self._steps_since_miss == STEPS_TO_FORGIVE:
            self._misses = 0
            self._pause.relax()
        return True

    def _usable(
        self, optimizer: Optimizer, gradients: Sequence[ReplicatedGradients]
    ) -> dict[ReplicatedGradients, WorkerStep]:
        """Pick the gradients that one team of workers can step with, and count any miss."""
        known = self._on_workers
        if not gradients:
            if known:
                self._miss(_NOT_ALL_REDUCED)
            return {}
        replicas = gradients[0].replicas
        of_one_team = [each for each in gradients if each.replicas.are(replicas)]
        steps = {each: step for each in of_one_team if (step := each.take_for_step(optimizer))}
        if len(steps) < len(of_one_team):
            self._miss(_GRADIENTS_EDITED)
            return {}
        if known and not known.replicas.are(replicas):
            self._miss("the batch reaches other devices from step to step")
        elif known and not all(map(known.has_same_copies, steps.values())):
            self._miss("the script assigns to the weights' `.data`")
        return steps

    def _repeat(
        self,
        replicas: Replicas,
        optimizer: Optimizer,
        steps: Mapping[ReplicatedGradients, WorkerStep],
    ) -> None:
        """Send the workers the step, after any of the optimizer's state that they lack."""
        if self._on_workers is None:
            entry = replicas.new_entry(STATES)
            self._on_workers = _WorkerState(replicas, entry, id(optimizer.state), set(), {})
            store_of(replicas.pool).expendable.add(self)
        known = self._on_workers
        stepped: dict[int, Tensor] = {}
        for step in steps.values():
            stepped |= step.stepped.by_key
        work = [(step.stepped.pickled, step.sums_key, step.edits) for step in steps.values()]
        orders = dumps((OptimizerUpdate.of(optimizer), work, torch.get_num_threads()))

        if missing := stepped.keys() - known.current:
            states = {key: optimizer.state.get(stepped[key], {}) for key in sorted(missing)}
            _send_states(replicas, known.entry.key, states)
            known.current.update(missing)
            known.keys.update((id(stepped[key]), key) for key in missing)
        # The weights that home updates alone have to be broadcast, and so has their state.
        if home_only := _updated_on_home_only(optimizer, stepped.values()):
            outdated = store_of(replicas.pool).outdate(home_only)
            known.current.difference_update(copies.key for copies in outdated)

        for gradients in steps:
            buckets = gradients.bucketed.broadcast_buckets
            freshness.note_step(buckets, stepped.keys(), replicas.team, self._check)
        log.debug("workers repeat the step of %d weights", len(stepped))
        replicas.notify(functools.partial(_step, known.entry.key, orders))
        freshness.account_for_step()

    def _miss(self, reason: str) -> None:
        log.debug("the workers' step has missed: %s", reason)
        self.reason, self._on_workers, self._check = reason, None, StepCheck()
        self._misses, self._steps_since_miss = self._misses + 1, 0
        if self._misses >= MISSES_ALLOWED:
            self._stop(reason)

    def _stop(self, reason: str) -> None:
        self.reason, self._on_workers = reason, None
        self._pause.start()

    def give_up_memory(self, *, on_workers: bool) -> bool:
        if not on_workers or self._on_workers is None:
            return False
        self._stop(_NO_ROOM)
        return True


def _updated_on_home_only(optimizer: Optimizer, on_workers: Collection[Tensor]) -> list[Tensor]:
    """List the parameters that the optimizer is about to update, and that workers do not."""
    parameters = [*parameters_of(optimizer)]
    if len(parameters) == len(on_workers):
        return []
    ids = {*map(id, on_workers)}
    return [x for x in parameters if id(x) not in ids and x.grad is not None]


def _send_states(replicas: Replicas, key: int, states: Mapping[int, State]) -> None:
    """Give the workers the state of some weights. Its large tensors are broadcast."""
    log.debug("sending the optimizer's state of %d weights", len(states))
    large = [x for state in states.values() for x in state.values() if _is_large(x)]
    outline = {
        weight: {name: Spec.of(x, x.is_cpu) if _is_large(x) else x for name, x in state.items()}
        for weight, state in states.items()
    }

    def on_home(session: Session) -> None:
        packed = {i: Bucket([tensor]).pack() for i, tensor in enumerate(large)}
        session.meet("state", None)
        session.transport.broadcast(session.team, packed).wait()

    replicas.run(functools.partial(_receive_states, key, dumps(outline)), on_home)


def _is_large(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() > 1


def _receive_states(key: int, pickled_outline: bytes, peer: Worker) -> Vote:
    states: dict[int, State] = pickle.loads(pickled_outline)
    arriving = []
    for state in states.values():
        for name, value in state.items():
            if isinstance(value, Spec):
                state[name] = tensor = value.empty(peer.device)
                arriving.append(Bucket([tensor]))
    peer.meet("state", None)
    with torch.no_grad():
        peer.transport.broadcast(peer.team, dict(enumerate(arriving))).wait()
    STATES.on(peer).setdefault(key, {}).update(states)
    return Vote()


def _step(key: int, pickled_orders: bytes, peer: Worker) -> None:
    """On a worker: repeat home's edits of the gradients, and then its update."""
    try:
        update, work, threads = pickle.loads(pickled_orders)
        if peer.device.type == "cpu":  # A kernel's rounding may depend on how its work is divided.
            torch.set_num_threads(threads)
        weights, states = TENSORS.on(peer), STATES.on(peer)[key]
        inputs = []
        for pickled_weights, sums_key, edits in work:
            gradients = worker.SUMS.on(peer)[sums_key].tensors
            for edit in edits:
                edit.apply(gradients)
            inputs += [
                UpdateInput(group, weights[weight].data, gradients[i], states[weight])
                for group, weight, i in unpickled(pickled_weights)
            ]
        update.run(inputs)
    except Exception as error:  # The checksum will show that this worker's weights are behind.
        log.debug("the step has failed with %r", error)
        STATES.on(peer).pop(key, None)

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
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.mirror.copies import TENSORS
from abreast.optim.edits import dumps
from abreast.optim.replicas import Replicas
from abreast.optim.replicated_gradients import ReplicatedGradients, Steppable
from abreast.optim.update import OptimizerUpdate, Selection, State, UpdateInput
from abreast.parameters import freshness
from abreast.parameters.freshness import StepCheck
from abreast.parameters.store import store_of
from abreast.pool import Session, Worker, WorkerLost, WorkerTable
from abreast.pool.session import is_oom
from abreast.retries import BackOff
from abreast.runtime import worker
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.messages import Ballot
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

    def has_same_copies(self, part: Steppable) -> bool:
        """False if a weight has got new memory, and with it new copies that have no state."""
        keys = [key for _, key, _ in part.inputs]
        return [*map(self.keys.get, map(id, part.weights), keys)] == keys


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

    def step(
        self, optimizer: Optimizer, selection: Selection, held: Sequence[ReplicatedGradients]
    ) -> bool:
        """Start the step on the workers, just before home takes it. Returns False if it cannot."""
        if self._check.has_failed:
            self._miss(_WEIGHTS_DIFFER)
        if self._pause.skip_call():
            return False
        known = self._on_workers
        if known and (known.replicas.are_lost or known.state_id != id(optimizer.state)):
            self._on_workers = None
        parts = self._usable(selection, [each for each in held if not each.replicas.are_lost])
        if not parts or self.is_paused:
            return False
        replicas = next(iter(parts)).replicas
        try:
            self._repeat(replicas, optimizer, selection, parts)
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
        self, selection: Selection, held: Sequence[ReplicatedGradients]
    ) -> dict[ReplicatedGradients, Steppable]:
        """Pick the gradients that one team of workers can step with, and count any miss."""
        known = self._on_workers
        if not held:
            if known:
                self._miss(_NOT_ALL_REDUCED)
            return {}
        of_one_team = [each for each in held if each.replicas.are(held[0].replicas)]
        parts = {each: part for each in of_one_team if (part := each.take_for_step(selection))}
        if len(parts) < len(of_one_team):
            self._miss(_GRADIENTS_EDITED)
            return {}
        if known and not known.replicas.are(held[0].replicas):
            self._miss("the batch reaches other devices from step to step")
        elif known and not all(map(known.has_same_copies, parts.values())):
            self._miss("the script assigns to the weights' `.data`")
        return parts

    def _repeat(
        self,
        replicas: Replicas,
        optimizer: Optimizer,
        selection: Selection,
        parts: Mapping[ReplicatedGradients, Steppable],
    ) -> None:
        store = store_of(replicas.pool)
        if self._on_workers is None:
            entry = replicas.new_entry(STATES)
            self._on_workers = _WorkerState(replicas, entry, id(optimizer.state), set(), {})
            store.expendable.add(self)
        known = self._on_workers
        stepped = {
            key: weight
            for part in parts.values()
            for (_, key, _), weight in zip(part.inputs, part.weights, strict=True)
        }
        for_workers = [part._replace(weights=[]) for part in parts.values()]
        orders = dumps((OptimizerUpdate.of(optimizer), for_workers, torch.get_num_threads()))
        if missing := stepped.keys() - known.current:
            states = {key: optimizer.state.get(stepped[key], {}) for key in sorted(missing)}
            _send_states(replicas, known.entry.key, states)
            known.current.update(missing)
            known.keys.update((id(stepped[key]), key) for key in missing)
        if len(stepped) < len(selection):
            ids = {*map(id, stepped.values())}
            others = [weight for _, weight in selection if id(weight) not in ids]
            known.current.difference_update(copies.key for copies in store.outdate(others))
        for each in parts:
            buckets = each.members.broadcast_buckets
            freshness.note_step(buckets, stepped.keys(), replicas.team, self._check)
        log.debug("workers repeat the step of %d weights", len(stepped))
        replicas.tell(functools.partial(_step_after_reply, known.entry.key, orders))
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


def _send_states(replicas: Replicas, key: int, states: Mapping[int, State]) -> None:
    """Give the workers the state of some weights. Its large tensors are broadcast."""
    log.debug("sending the optimizer's state of %d weights", len(states))
    large = [x for state in states.values() for x in state.values() if _is_large(x)]
    outline = {
        weight: {name: Spec.of(x, x.is_cpu) if _is_large(x) else x for name, x in state.items()}
        for weight, state in states.items()
    }

    def on_home(session: Session) -> None:
        packed = {at: Bucket([tensor]).pack() for at, tensor in enumerate(large)}
        session.meet("state", None)
        session.transport.broadcast(session.team, packed).wait()

    replicas.run(functools.partial(_receive_states, key, dumps(outline)), on_home)


def _is_large(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() > 1


def _receive_states(key: int, pickled_outline: bytes, peer: Worker) -> Ballot:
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
    return Ballot()


def _step_after_reply(key: int, pickled_orders: bytes, peer: Worker) -> Ballot:
    """Reply at once, so that home takes its step at the same time as this worker."""
    peer.after_reply.append(functools.partial(_step, key, pickled_orders, peer))
    return Ballot()


def _step(key: int, pickled_orders: bytes, peer: Worker) -> None:
    try:
        update, parts, threads = pickle.loads(pickled_orders)
        if peer.device.type == "cpu":  # A kernel's rounding may depend on how its work is divided.
            torch.set_num_threads(threads)
        weights, states, inputs = TENSORS.on(peer), STATES.on(peer)[key], []
        for part in parts:
            gradients = worker.SUMS.on(peer)[part.sums_key].tensors
            for edit in part.edits:
                edit.apply(gradients)
            inputs += [
                UpdateInput(group, weights[weight].data, gradients[at], states[weight])
                for group, weight, at in part.inputs
            ]
        update.run(inputs)
    except Exception as error:  # The checksum will show that this worker's weights are behind.
        log.debug("the step has failed with %r", error)
        STATES.on(peer).pop(key, None)

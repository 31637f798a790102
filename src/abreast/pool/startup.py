"""Takes new workers to the point where they can serve calls. Every stage has a deadline.

1. Each worker opens its device. One that is full or broken is dropped.
2. NCCL is tried among the workers and a trial process on home's GPU: see `nccl_trial`.
3. The controller joins them, and the first transport that passes the self-test is taken.

A stage that fails raises `WorkerLost` or `LinkBroken`. The pool then starts again, without the
device or the transport at fault.
"""

from collections.abc import Sequence
from functools import partial

from abreast.errors import warn
from abreast.pool import nccl_trial, selftest, worker
from abreast.pool.launch import Launcher
from abreast.pool.losses import LossKind, WorkerLost
from abreast.pool.session import Session
from abreast.pool.worker_set import WorkerSet, timeout_seconds
from abreast.transport.groups import LinkBroken

STAGE_SECONDS = 60.0
"""A stage may take this long, or ABREAST_TIMEOUT if that is more."""


def stage_seconds() -> float:
    return max(STAGE_SECONDS, timeout_seconds())


def prepare(worker_set: WorkerSet, launcher: Launcher) -> None:
    """Take new workers through all stages, and mark them as ready."""
    # No transport is open yet, and this session carries only messages.
    session = Session(worker_set, None, worker_set.everyone)  # type: ignore[arg-type]
    _open_devices(worker_set, session)
    worker_set.pass_on_nccl_variables()
    if 0 in worker_set.processes:  # The trial process has home's rank.
        # The trial is skipped if home's GPU admits no second process, as in exclusive mode.
        if 0 not in worker_set.unusable:
            with worker_set.deadline(stage_seconds()):
                _try_nccl(worker_set, session)
        worker_set.stop_trial_process()
        launcher.end_trial()
    _open_transport(worker_set, launcher.transports)
    session.send(dict.fromkeys(worker_set.processes, worker.finish_starting))
    session.values()
    worker_set.ready = True


def _open_transport(worker_set: WorkerSet, names: Sequence[str]) -> None:
    """Open the first of these transports that passes the self-test."""
    for name in names:
        with worker_set.deadline(stage_seconds()):
            worker_set.open_transport(name)
            flaw = selftest.check(worker_set.session(worker_set.everyone))
            if flaw is None:
                return
            if name == names[-1]:
                raise LinkBroken(f"its self-test failed: {flaw}")
            worker_set.disconnect()
        note = f"{name} failed its self-test ({flaw}), so a slower path is used"
        worker_set.notes.append(note)
        warn(note)


def _open_devices(worker_set: WorkerSet, session: Session) -> None:
    """Have each worker open its device, and record in `unusable` the ranks that cannot."""
    # Importing torch from a network drive can take minutes, so the clock starts after that.
    session.send(dict.fromkeys(worker_set.processes, worker.do_nothing))
    session.values()
    assignments = worker_set.assignments.items()
    session.send({rank: partial(worker.open_device, rank, each) for rank, each in assignments})
    try:
        with worker_set.deadline(stage_seconds()):
            votes = session.replies()
    except WorkerLost as lost:
        if lost.rank == 0 and LossKind.LINK in lost.kind:  # The deadline has passed.
            reason = f"it did not open within {stage_seconds():g} s"
            worker_set.unusable = dict.fromkeys(session.awaited, reason)
        raise
    failures = {rank: vote.failure for rank, vote in votes.items() if vote.failure}
    worker_set.unusable = {rank: failure.summary for rank, failure in failures.items()}
    if ranks := worker_set.unusable.keys() - {0}:
        raise WorkerLost(min(ranks), "cannot use its device")


def _try_nccl(worker_set: WorkerSet, session: Session) -> None:
    request = partial(nccl_trial.run, worker_set.rendezvous, nccl_trial.PATIENCE_SECONDS)
    session.send(dict.fromkeys(worker_set.processes, request))
    session.values()
    session.send(dict.fromkeys(worker_set.processes, nccl_trial.close))
    session.values()

"""A team of workers that holds some tensors, and the requests that all its replicas run."""

import functools
import io
import itertools
import pickle
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from abreast.balancing.ledger import Ledger
from abreast.failures import OutOfRoom, Raised
from abreast.pool import Pool, Session, Worker, WorkerLost, WorkerTable
from abreast.pool.session import OneWay
from abreast.pool.worker_set import WorkerSet
from abreast.runtime.controller.exchange import Exchange, RemoteHandle
from abreast.runtime.messages import Vote
from abreast.transport import Team

T = TypeVar("T")

VotingRequest = Callable[[Worker], Vote]

_keys = itertools.count()


class Replicas(NamedTuple):
    """Home and some workers of one generation. What they hold is lost with that generation."""

    pool: Pool
    workers: WorkerSet
    team: Team
    ledger: Ledger

    @property
    def are_lost(self) -> bool:
        return self.workers.stopped

    def are(self, other: "Replicas") -> bool:
        """Whether both are the same processes."""
        return self.workers is other.workers and self.team == other.team

    def new_entry(self, table: WorkerTable[T]) -> RemoteHandle:
        """Reserve a key in one of the workers' tables."""
        return RemoteHandle(self.workers, table, next(_keys))

    def run(
        self, on_workers: VotingRequest, on_home: Callable[[Session], T]
    ) -> tuple[T, list[bytes]]:
        """Run a request on the workers, and a function on home meanwhile.

        Returns that function's result, and the payloads of the workers' votes. Raises the error
        of any replica, or `WorkerLost`.
        """
        return self.run_prepared(lambda _: dict.fromkeys(self.team[1:], on_workers), on_home)

    def run_prepared(
        self,
        prepare: Callable[[Session], dict[int, VotingRequest]],
        on_home: Callable[[Session], T],
    ) -> tuple[T, list[bytes]]:
        """`run`, with each rank's request made by a function that may add tensors to it."""
        if self.are_lost:
            raise WorkerLost(0, "was restarted")
        try:
            with Exchange.opened(self.pool, self.team, self.ledger) as exchange, torch.no_grad():
                exchange.session.send(prepare(exchange.session))
                with exchange.running_on_home():
                    result = on_home(exchange.session)
                    exchange.own_vote = Vote()
                payloads = exchange.count_votes()
        except (OutOfRoom, Raised) as failure:
            raise failure.error from failure.error.__cause__
        return result, [*payloads.values()]

    def notify(self, action: Callable[[Worker], None]) -> None:
        """Have the workers run an action, and do not wait for them. May raise `WorkerLost`."""
        if self.are_lost:
            raise WorkerLost(0, "was restarted")
        with self.pool.session(self.team) as (_, session):
            session.send(dict.fromkeys(self.team[1:], OneWay(action)))


def dumps(value: object) -> bytes:
    """Pickle a value that may hold small tensors. They keep their device, and lose any history.

    Each worker's own GPU has home's index. Torch's own pickling takes twenty times as long.
    """
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {Tensor: _by_value, torch.nn.Parameter: _by_value}
    pickler.dump(value)
    return file.getvalue()


def _by_value(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[object, ...]]:
    make = functools.partial(torch.tensor, dtype=tensor.dtype, device=tensor.device)
    return make, (tensor.tolist(),)

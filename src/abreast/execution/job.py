"""What a split call is run with: the user's options, the call itself, and its plan."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast.execution.balance import Balancer
from abreast.execution.ledger import Ledger
from abreast.execution.program import Program, Seat
from abreast.execution.state.snapshot import Lineage, Snapshot
from abreast.execution.values import layout, tree
from abreast.pool import Pool


@dataclass(frozen=True)
class Options:
    shares: tuple[float, ...] | None = None
    strict: bool = False
    exact_random: bool = False
    sync_batchnorm: bool = True

    @property
    def measures(self) -> bool:
        return self.shares is None and not torch.are_deterministic_algorithms_enabled()


@dataclass(eq=False)
class Plan:
    """A rehearsal's result, and what running it has taught."""

    inputs: Any
    """The layout of the arguments."""
    program: Program
    balancer: Balancer
    leaves_results: bool = True
    """Whether large results stay on their replicas. It stops once they turn out to be read."""
    sparse_leaves: set[int] = dataclasses.field(default_factory=set)


@dataclass(frozen=True)
class Job:
    """One call of a parallelized model, and all that it is run with."""

    pool: Pool
    ledger: Ledger
    options: Options
    name: str
    method: str
    snapshot: Snapshot
    lineage: Lineage
    arguments: Any
    """The tree of `(args, kwargs)`."""
    stays_on_host: Callable[[Tensor], bool]
    """Whether an argument is on the CPU on purpose, although home is an accelerator."""

    @property
    def home(self) -> torch.device:
        return self.pool.devices[0]

    def at_home(self, tensor: Tensor) -> Tensor:
        return tensor if self.stays_on_host(tensor) else tensor.to(self.home)

    def shard(self, inputs: Any, seat: Seat) -> tree.Extracted:
        """The arguments for one seat's rows, given their layout."""
        rows = slice(seat.start, seat.stop)
        return tree.extract(layout.take(inputs, self.arguments, rows, seat.total))

    def seat(self, total: int, **details: Any) -> Seat:
        """The seat of a replica that has all the rows."""
        return Seat(
            start=0,
            stop=total,
            strata=(0, total),
            home=self.home,
            device=self.home,
            exact_random=self.options.exact_random,
            sync_batchnorm=self.options.sync_batchnorm,
            **details,
        )


def writable_buffers(snapshot: Snapshot) -> list[int]:
    """The tensors that a forward may write to, and that each replica therefore gets a copy of."""
    return [
        at
        for at, tensor in enumerate(snapshot.tensors)
        if snapshot.places[at]
        and not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
    ]

"""The state of one parallelized model, which the call sites of all its submodules share."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import nn

from abreast import torch_private
from abreast.balancing.ledger import CallRecord, Ledger
from abreast.dispatch.dispatcher import Dispatcher
from abreast.dispatch.moves import Mover
from abreast.dispatch.rehearsal import Rehearsal, RehearsalMode
from abreast.dispatch.repeats import Repeats
from abreast.pool import Pool
from abreast.runtime.controller.plan import Options


@dataclasses.dataclass(frozen=True)
class Choices:
    """The arguments of `parallelize`."""

    devices: tuple[torch.device, ...]
    options: Options
    methods: tuple[str, ...]


class SiteState(Protocol):
    """What a `CallSite` has learnt from its calls. A rehearsal swaps this for a temporary copy."""

    name: str
    dispatcher: Dispatcher | None
    record: CallRecord | None
    repeats: Repeats | None


class Parallel:
    """What a parallelized model and all its submodules have in common.

    Args:
        pool: The workers, or None if the model runs on one device.
    """

    def __init__(self, model: nn.Module, choices: Choices, pool: Pool | None) -> None:
        self.model = weakref.ref(model)
        self.choices = choices
        self.pool = pool
        self.ledger = Ledger()
        self.mover = Mover(model, choices.devices[0])
        self.released = False
        """Whether `release` has made the model a plain one again."""
        self.running_whole: list[int] = []
        """The threads that are using the model's real tensors, which a split call would swap."""
        self.warned: set[object] = set()
        """The reason and source line of each refusal that the user has been warned of."""
        self.dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
        self.sites: weakref.WeakSet[SiteState] = weakref.WeakSet()
        self.rehearsal: Rehearsal | None = None
        self.review: Callable[[CallRecord], int] | None = None
        """Looks at how the run is going, before a site's first call. It returns the number of the
        call before which it wants to look again."""

    @contextlib.contextmanager
    def rehearsing(self, options: Options) -> Iterator[Ledger]:
        """Run the block's calls with other options, and yield a temporary ledger for them.

        What these calls count and refuse is dropped afterwards, so that `verify` changes neither
        the report nor the way in which later calls run.
        """
        before = self.ledger, self.choices, self.warned
        states = {site: (site.dispatcher, site.record, site.repeats) for site in self.sites}
        self.ledger = Ledger()
        self.warned = {*self.warned}
        self.choices = dataclasses.replace(self.choices, options=options)
        try:
            with contextlib.ExitStack() as stack:
                for site in states:
                    site.record = self.ledger.record(site.name)
                    if site.dispatcher is not None:
                        temporary = site.dispatcher.for_rehearsal(self.ledger, options, site.record)
                        site.dispatcher = stack.enter_context(temporary)
                yield self.ledger
        finally:
            self.ledger, self.choices, self.warned = before
            self.rehearsal = None
            for site in self.sites:
                site.dispatcher, site.record, site.repeats = states.get(site, (None, None, None))

    def rehearse(self, manner: RehearsalMode) -> Rehearsal:
        """Begin one run of the user's step, within `rehearsing`.

        Every run starts from the same generator state, so its calls would be taken for repetitions
        of the previous run's calls. Those are therefore forgotten.
        """
        self.ledger.clear()
        for site in self.sites:
            site.repeats = None
        self.rehearsal = Rehearsal(manner)
        return self.rehearsal

    def drop_weight_references(self) -> None:
        """Drop every reference to the weights' memory, so that `.to()` can free it at once."""
        for dispatcher in self.dispatchers:
            dispatcher.drop_weight_references()


def parallel_of(module: nn.Module) -> Parallel | None:
    """Return the state of the parallelized model that a module is, or belongs to."""
    interceptor = vars(module).get(torch_private.CALL)
    site = getattr(interceptor, "site", None)
    # A clone of the module has the same interceptor, but is not parallelized.
    if interceptor is None or site is None or not interceptor.belongs_to(module):
        return None
    parallel: Parallel = site.parallel
    return None if parallel.released else parallel

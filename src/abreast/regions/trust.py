"""The controller's say about regions: when they are proven, and when the trust in them ends.

Each replica keeps its own table of regions. The tables stay alike because every replica is told the
same stage for each call, and all start again from nothing whenever the epoch changes.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from torch import nn

from abreast import torch_private
from abreast.mirror.holders import Attributes, Entries, Holder
from abreast.mirror.snapshot import Lineage, Snapshot
from abreast.recent import Recent
from abreast.regions.dispatch import Stage
from abreast.regions.table import Table
from abreast.torch_private import Backend

PROOFS_PER_SHAPE = 6
PROOFS_FOR_COMPILING = 16
"""So many calls may run several times to prove their regions at once, and then one call in 50."""
REGION_BYTES = 64 << 20
"""A region waits for all its weights before it starts, so a large one hides no broadcast."""


class Trust:
    """For one kind of call. Modules go by their indices in the snapshot."""

    def __init__(self) -> None:
        self.epoch, self.table = 0, Table()
        self.enabled = True
        self.excluded: frozenset[int] = frozenset()
        self.exposed: frozenset[int] = frozenset()
        self.backends: dict[int, Backend] = {}
        self._calls: Recent[int] = Recent(256)
        """By the arguments' shapes: how far their proof has come."""
        self._extra_proofs = 0
        self._known: tuple[Lineage, Snapshot, object] | None = None
        self._changes: Counter[int] = Counter()
        self._restless: set[int] = set()
        """The holders that change so often that no region may reach them."""

    def end(self) -> None:
        self.epoch, self.table = self.epoch + 1, Table()
        self._calls.clear()

    def enter(
        self,
        lineage: Lineage,
        snapshot: Snapshot,
        context: object,
        backend: Backend | None,
        broadcasts: bool,
    ) -> None:
        """Before a call. Regions hold for one Python state and one `context`, such as the team."""
        known, self._known = self._known, (lineage, snapshot, context)
        if known is None or known[0] is not lineage:
            self._restless, self._changes = set(), Counter()
            self._survey(snapshot.modules, backend, broadcasts)
            numbered, exposed = enumerate(snapshot.modules), lineage.walk.exposed
            self.exposed = frozenset(at for at, module in numbered if id(module) in exposed)
            self.end()
        elif known[2] != context or (
            known[1] is not snapshot and self.is_shaken_by(known[1].differences(snapshot))
        ):
            self.end()

    def _survey(
        self, modules: Sequence[nn.Module], backend: Backend | None, broadcasts: bool
    ) -> None:
        indices = {id(module): at for at, module in enumerate(modules)}
        self.backends = {}
        for at, module in enumerate(modules):
            if chosen := (torch_private.compile_backend(module) if at else backend):
                parts = (indices.get(id(part)) for part in module.modules())
                self.backends.update((part, chosen) for part in parts if part is not None)
        sizes = [sum(x.nbytes for x in each.parameters() if x.requires_grad) for each in modules]
        limit = max(REGION_BYTES, sizes[0] // 8) if broadcasts else float("inf")
        self.excluded = frozenset(
            at
            for at, module in enumerate(modules)
            if torch_private.is_compile_wrapper(module)
            or (sizes[at] > limit and [*module.children()])
        )

    def is_shaken_by(self, changed: Sequence[int]) -> bool:
        """Whether changes to these holders may matter to a region.

        A module whose attributes keep changing, as with a counter, is given up with those around
        it, so that the others can stay regions.
        """
        assert self._known is not None
        lineage, snapshot, _ = self._known
        new = [index for index in changed if index not in self._restless]
        self._changes.update(new)
        for index in (index for index in new if self._changes[index] > 2):
            holder, modules = snapshot.holders[index], snapshot.modules
            owner = next((module for module in modules if _belongs_to(holder, module)), None)
            if owner is not None and id(owner) not in lineage.walk.exposed:
                self._restless.add(index)
                self.excluded |= {
                    at for at, each in enumerate(modules) if owner in {*each.modules()}
                }
        return bool(new)

    def stage(self, shapes: Hashable, *, first: bool, trial: bool, proving: bool) -> Stage:
        """Shapes are worth a proof once they come again. With a compiler it cannot wait."""
        if not self.enabled:
            return Stage.OFF
        if trial or self.backends:
            return Stage.PROVE if proving else Stage.USE
        calls = self._calls.at(shapes, lambda: int(first))
        return Stage.OFF if calls == 0 else Stage.PROVE if calls <= PROOFS_PER_SHAPE else Stage.USE

    def note_call(self, shapes: Hashable, stage: Stage, unsettled: bool) -> None:
        if (calls := self._calls.get(shapes)) is None:
            return
        if stage is Stage.PROVE and not unsettled:
            self._calls[shapes] = PROOFS_PER_SHAPE + 1
        else:  # A branch that is new since the proof gets its chance now and then.
            self._calls[shapes] = 1 if unsettled and calls % 100 == 99 else calls + 1

    def affords_proof(self, calls: int) -> bool:
        """A compiled model whose regions never settle must not run every forward several times."""
        affords = bool(self.backends) and self._extra_proofs < PROOFS_FOR_COMPILING + calls // 50
        self._extra_proofs += affords
        return affords


def _belongs_to(holder: Holder, module: nn.Module) -> bool:
    if isinstance(holder, Attributes):
        return holder.owner is module
    return isinstance(holder, Entries) and holder.container is vars(module)["_buffers"]

"""The controller's say about regions: when they are proven, and when the trust in them ends.

Each replica keeps its own table of regions. The tables stay alike because every replica is told the
same stage for each call, and all start again from nothing whenever the epoch changes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import nn

from abreast import torch_private
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Lineage
from abreast.recent import Recent
from abreast.regions.dispatch import Stage
from abreast.regions.table import RegionTable
from abreast.retries import BackOff
from abreast.torch_private import Backend

PROOFS_PER_SHAPE = 6
FIRST_WAIT, LONGEST_WAIT = 10, 100
PROOFS_FOR_COMPILING = 16
"""So many calls may run several times to prove their regions at once, and then one call in 50."""
REGION_BYTES = 64 << 20
"""A region waits for all its weights before it starts, so a large one hides no broadcast."""


@dataclass
class _Progress:
    """How far the regions for one set of shapes have come."""

    proofs_left: int = 0
    """So many more calls may prove regions."""
    pause: BackOff = field(default_factory=lambda: BackOff(FIRST_WAIT, 2, LONGEST_WAIT))
    """So many calls have to lack a region before proofs start again."""
    has_started_again: bool = False
    """A first change of branch or setting is proven at once, and later ones after a pause."""


class Trust:
    """For one kind of call. Modules go by their indices in the snapshot."""

    def __init__(self) -> None:
        self.epoch, self.table = 0, RegionTable()
        self.enabled = True
        self.excluded: frozenset[int] = frozenset()
        self.exposed: frozenset[int] = frozenset()
        self.backends: dict[int, Backend] = {}
        self._progress: Recent[_Progress] = Recent(256)
        """By the shapes of the arguments."""
        self._extra_proofs = 0
        self._disagreed: set[Hashable] = set()
        self._known: tuple[Lineage, object] | None = None

    def end(self) -> None:
        self.epoch, self.table = self.epoch + 1, RegionTable()
        self._progress.clear()

    def enter(
        self,
        lineage: Lineage,
        snapshot: Snapshot,
        context: object,
        backend: Backend | None,
        broadcasts: bool,
    ) -> None:
        """Before a call. Regions hold for one lineage and one `context`, such as the team."""
        known, self._known = self._known, (lineage, context)
        if known is None or known[0] is not lineage:
            self._survey(snapshot.modules, backend, broadcasts)
            numbered, exposed = enumerate(snapshot.modules), lineage.walk.exposed
            self.exposed = frozenset(at for at, module in numbered if id(module) in exposed)
        if known != self._known:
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

    def stage(self, shapes: Hashable, *, first: bool) -> Stage:
        """Shapes are worth a proof once they come again. With a compiler it cannot wait."""
        if not self.enabled:
            return Stage.OFF
        is_new = shapes not in self._progress
        progress = self._progress.at(shapes, _Progress)
        if is_new and not self.backends:
            progress.proofs_left = PROOFS_PER_SHAPE
            if not first:
                return Stage.OFF
        return Stage.PROVE if progress.proofs_left else Stage.USE

    def note_call(self, shapes: Hashable, stage: Stage, could_prove_more: bool) -> None:
        """`could_prove_more` says that another call which proves regions could find more."""
        if (progress := self._progress.get(shapes)) is None or stage is Stage.OFF:
            return
        if stage is Stage.PROVE:
            progress.proofs_left = max(progress.proofs_left - 1, 0) if could_prove_more else 0
            progress.pause.calls_left = LONGEST_WAIT if could_prove_more else 0
            if progress.has_started_again and not could_prove_more:
                progress.pause.start()
        elif not could_prove_more:
            if not progress.pause.skip_call():
                progress.pause.relax()
        elif not progress.pause.skip_call():  # A branch or a setting is new since the proof.
            progress.proofs_left, progress.has_started_again = PROOFS_PER_SHAPE, True

    def has_disagreed_before(self, module: Hashable) -> bool:
        """Note that the replicas went different ways when this module's guard failed on home."""
        before = module in self._disagreed
        self._disagreed.add(module)
        return before

    def affords_proof(self, calls: int) -> bool:
        """A compiled model whose regions never settle must not run every forward several times."""
        affords = bool(self.backends) and self._extra_proofs < PROOFS_FOR_COMPILING + calls // 50
        self._extra_proofs += affords
        return affords

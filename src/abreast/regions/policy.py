"""The controller's policy on regions: when to prove them, and when to forget them.

Each replica keeps its own table of regions. The tables stay alike because every replica is told the
same stage for each call, and because all of them drop their tables at the same time.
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
"""The most calls in a row that try to prove regions for one set of argument shapes."""
FIRST_WAIT, LONGEST_WAIT = 10, 100
PROOFS_FOR_COMPILING = 16
"""How many extra passes a compiled model may spend on proofs, plus one for every 50 calls."""
REGION_BYTES = 64 << 20
"""A region waits for all its weights before it starts, so a large one hides no broadcast."""


@dataclass
class _Progress:
    """How far the proofs for one set of argument shapes have come."""

    proofs_left: int = 0
    """How many more calls may prove regions."""
    pause: BackOff = field(default_factory=lambda: BackOff(FIRST_WAIT, 2, LONGEST_WAIT))
    """Counts the calls that have to pass before proofs may start again."""
    has_started_again: bool = False
    """Whether proofs have been restarted. The first restart is immediate, and later ones wait."""


class RegionPolicy:
    """Chooses the `Stage` of each call of one plan. Modules go by their indices in the snapshot."""

    def __init__(self) -> None:
        self.resets = 0
        """Counts how often all regions were forgotten. A worker then drops its own table."""
        self.table = RegionTable()
        """Home's regions."""
        self.enabled = True
        self.excluded: frozenset[int] = frozenset()
        """The modules that must not be regions."""
        self.exposed: frozenset[int] = frozenset()
        """The modules that code can reach in more ways than through their parent."""
        self.backends: dict[int, Backend] = {}
        """The modules that the user has compiled, and their submodules."""
        self._progress: Recent[_Progress] = Recent(256)
        """By the shapes of the arguments."""
        self._extra_proofs = 0
        self._disagreed: set[Hashable] = set()
        self._known: tuple[Lineage, object] | None = None

    def forget_regions(self) -> None:
        """Forget all regions, on every replica."""
        self.resets += 1
        self.table = RegionTable()
        self._progress.clear()

    def enter(
        self,
        lineage: Lineage,
        snapshot: Snapshot,
        context: object,
        backend: Backend | None,
        broadcasts: bool,
    ) -> None:
        """Prepare a call, and forget all regions if the lineage or the `context` has changed.

        Args:
            context: All else that a proof depends on, such as the team and torch's modes.
            backend: How the user has compiled the called module, if at all.
            broadcasts: Whether the transport copies weights to the workers during the forward.
        """
        known, self._known = self._known, (lineage, context)
        if known is None or known[0] is not lineage:
            self._survey(snapshot.modules, backend, broadcasts)
            numbered, exposed = enumerate(snapshot.modules), lineage.walk.exposed
            self.exposed = frozenset(i for i, module in numbered if id(module) in exposed)
        if known != self._known:
            self.forget_regions()

    def _survey(
        self, modules: Sequence[nn.Module], backend: Backend | None, broadcasts: bool
    ) -> None:
        """Find the modules that are compiled, and those that must not be regions."""
        indices = {id(module): i for i, module in enumerate(modules)}
        self.backends = {}
        for index, module in enumerate(modules):
            chosen = backend if index == 0 else torch_private.compile_backend(module)
            if chosen:
                submodules = (indices.get(id(submodule)) for submodule in module.modules())
                self.backends.update(
                    (submodule, chosen) for submodule in submodules if submodule is not None
                )
        sizes = [sum(x.nbytes for x in each.parameters() if x.requires_grad) for each in modules]
        limit = max(REGION_BYTES, sizes[0] // 8) if broadcasts else float("inf")
        self.excluded = frozenset(
            i
            for i, module in enumerate(modules)
            if torch_private.is_compile_wrapper(module)
            or (sizes[i] > limit and [*module.children()])
        )

    def stage(self, shapes: Hashable, *, first: bool) -> Stage:
        """Choose the stage of a call whose arguments have these shapes.

        A proof is slow, so new shapes get one only when they come a second time, or in the plan's
        `first` call. A compiled model starts with `USE`, and `affords_proof` grants its proofs.
        """
        if not self.enabled:
            return Stage.OFF
        is_new = shapes not in self._progress
        progress = self._progress.get_or_make(shapes, _Progress)
        if is_new and not self.backends:
            progress.proofs_left = PROOFS_PER_SHAPE
            if not first:
                return Stage.OFF
        return Stage.PROVE if progress.proofs_left else Stage.USE

    def note_call(self, shapes: Hashable, stage: Stage, could_prove_more: bool) -> None:
        """Update the schedule of proofs after a call.

        Args:
            could_prove_more: Whether another call with `Stage.PROVE` could find more regions.
        """
        if (progress := self._progress.get(shapes)) is None or stage is Stage.OFF:
            return
        if stage is Stage.PROVE:
            if could_prove_more:
                progress.proofs_left = max(progress.proofs_left - 1, 0)
                progress.pause.calls_left = LONGEST_WAIT  # In case the proofs run out.
            else:
                progress.proofs_left = 0
                progress.pause.calls_left = 0
                if progress.has_started_again:
                    progress.pause.start()
        elif not could_prove_more:
            if not progress.pause.count_down():
                progress.pause.relax()
        elif not progress.pause.count_down():  # A branch or a setting is new since the proof.
            progress.proofs_left = PROOFS_PER_SHAPE
            progress.has_started_again = True

    def has_disagreed_before(self, module: Hashable) -> bool:
        """Note that this module's guard has made the replicas diverge. Returns whether it had."""
        before = module in self._disagreed
        self._disagreed.add(module)
        return before

    def affords_proof(self, calls: int) -> bool:
        """Whether a compiled model may run an extra pass to prove regions. Counts that pass if so.

        The limit keeps a model whose proofs never finish from running every forward several times.
        """
        affords = bool(self.backends) and self._extra_proofs < PROOFS_FOR_COMPILING + calls // 50
        if affords:
            self._extra_proofs += 1
        return affords

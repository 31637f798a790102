"""Guards for the proofs of opaque kernels, which hold only while the kernel reads the same state.

A proof is keyed by the kernel's arguments (`sharding/opaque/kernels.py`), but its code may also
read a global or a class attribute. Only home keeps these guards, since the workers mirror its state
and are sent its proofs.

A kernel has two guards. One covers all of its code, and is checked at each call of the kernel. The
other covers its backward alone, for which the script may change the state after that call.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from abreast.failures import Remedy, Retry
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracing import Code, Tracer
from abreast.regions.guard import Guard, ModelState
from abreast.sharding.core import AroundBackward
from abreast.sharding.settings import KernelProof

CHANGES_BEFORE_GATHERING = 8
"""A kernel whose state has changed this often stays gathered, since each proof costs a pass."""


@dataclass
class _Record:
    """What a plan knows of one kind of kernel call that it has tried on parts."""

    guard: Guard | None = None
    backward_guard: Guard | None = None
    ran: dict[int, Code] = field(default_factory=dict)
    """The functions that ran in any of its experiments."""
    ran_in_backward: dict[int, Code] = field(default_factory=dict)
    changes: int = 0
    """How often its state has changed."""


@dataclass
class GuardedKernels:
    """A plan's proofs of kernels, and their guards."""

    proofs: dict[str, KernelProof]
    """The plan's own. The key of a proof starts with the kind, and a failure's key is the kind."""
    records: defaultdict[str, _Record] = field(default_factory=lambda: defaultdict(_Record))
    """By the kind of kernel call."""

    def drop(self, kind: str, *, for_good: bool) -> None:
        """Forget a kernel's proofs. It is tried on parts again, unless this is `for_good`."""
        record = self.records[kind]
        record.guard = record.backward_guard = None
        for key in [key for key in self.proofs if key.startswith(f"{kind} ")]:
            del self.proofs[key]
        if for_good:
            self.proofs[kind] = None


class KernelGuards:
    """Builds and checks the guards for one call of the model, in its forward and its backward."""

    def __init__(self, kernels: GuardedKernels, snapshot: Snapshot) -> None:
        self._kernels, self._snapshot = kernels, snapshot
        self._on_parts: dict[Guard, str] = {}
        """The backward guard and the kind of each kernel that this call has run on parts."""

    @contextlib.contextmanager
    def proving(self, kind: str, kernel: object) -> Iterator[AroundBackward]:
        """Surround a kernel's experiment, and guard all that its code can read from then on."""
        record, tracer = self._kernels.records[kind], Tracer()

        @contextlib.contextmanager
        def around_backward() -> Iterator[None]:
            with tracer.collecting() as of_backward:
                yield
            record.ran_in_backward.update(of_backward.ran)

        with tracer.running(), tracer.collecting() as trace:
            yield around_backward
        record.ran.update(trace.ran)
        model = ModelState(self._snapshot)
        record.guard = Guard(model, [kernel], record.ran.values())
        if record.ran_in_backward:
            record.backward_guard = Guard(model, [kernel], record.ran_in_backward.values())

    def drop_if_stale(self, kind: str) -> bool:
        """Drop a kernel's proofs if its state has changed, and return whether it has."""
        record = self._kernels.records[kind]
        stays_gathered = kind in self._kernels.proofs
        if record.guard is None or stays_gathered or record.guard.holds():
            return False
        record.changes += 1
        self._kernels.drop(kind, for_good=record.changes >= CHANGES_BEFORE_GATHERING)
        return True

    def note_on_parts(self, kind: str) -> None:
        """Record that a kernel runs on parts, and so will its backward."""
        if (guard := self._kernels.records[kind].backward_guard) is not None:
            self._on_parts[guard] = kind

    def check_backwards(self) -> None:
        """Raise `Retry` if a backward that is to run on parts was proven for another state.

        Only a new forward can gather that kernel's operands. The script may well make the same
        change in each step, so the kernel stays gathered.
        """
        stale = [kind for guard, kind in self._on_parts.items() if not guard.holds()]
        for kind in stale:
            self._kernels.drop(kind, for_good=True)
        if stale:
            raise Retry(Remedy.GATHER_KERNEL)

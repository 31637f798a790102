"""Guards for the proofs of opaque kernels, which hold only while the kernel reads the same state.

A proof is keyed by the kernel's arguments (`sharding/opaque/kernels.py`), but its code may also
read a global or a class attribute. Only home keeps these guards, since the workers mirror its state
and are sent its proofs.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from abreast.failures import Remedy, Retry
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracing import Code, Tracer
from abreast.regions.guard import Guard, ModelState
from abreast.sharding.settings import KernelProof

CHANGES_BEFORE_GATHERING = 8
"""A kernel whose state has changed this often stays gathered, since each proof costs a pass."""


class KernelGuards:
    """One guard for each kind of kernel call that a plan has tried on parts.

    Args:
        proofs: The plan's proofs. Each key starts with the kind of the kernel call.
    """

    def __init__(self, proofs: dict[str, KernelProof]) -> None:
        self._proofs = proofs
        self._guards: dict[str, Guard] = {}
        self._ran: dict[str, dict[int, Code]] = {}
        """By kind: the functions that ran in any of its proofs."""
        self._changes: Counter[str] = Counter()
        self._snapshot: Snapshot

    def for_pass(self, snapshot: Snapshot) -> "KernelGuards":
        """Take the snapshot of the pass that is about to run, and return these guards."""
        self._snapshot = snapshot
        return self

    @contextlib.contextmanager
    def proving(self, kind: str, kernel: object) -> Iterator[None]:
        """Surround a kernel's experiment, and guard all that its code can read from then on."""
        tracer = Tracer()
        with tracer.running(), tracer.collecting() as trace:
            yield
        ran = self._ran.setdefault(kind, {})
        ran.update(trace.ran)
        self._guards[kind] = Guard(ModelState(self._snapshot), [kernel], ran.values())

    def check(self, kind: str) -> None:
        """If the kernel's state has changed, drop its proofs and start the attempt again."""
        guard = self._guards.get(kind)
        if guard is None or kind in self._proofs or guard.holds():  # A failure goes by `kind`.
            return
        del self._guards[kind]
        for key in [key for key in self._proofs if key.startswith(f"{kind} ")]:
            del self._proofs[key]
        self._changes[kind] += 1
        if self._changes[kind] >= CHANGES_BEFORE_GATHERING:
            self._proofs[kind] = None
        raise Retry(Remedy.PROVE_KERNEL)

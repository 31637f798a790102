"""Why a worker was lost.

The process that notices a loss classifies it, once, as a `Cause`. Recovery goes by the cause's
`LossKind`, and the text is only for the user.
"""

import enum
import json
from typing import NamedTuple, Self

from abreast.failures import Setback
from abreast.transport.groups import LinkBroken

OOM_SIGNS = ("DefaultCPUAllocator: ", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
"""How the CPU allocator and CUDA's libraries report a lack of memory, in a plain RuntimeError."""
_QUOTED_OOM_SIGNS = ("MemoryError", "'out of memory'", *OOM_SIGNS)
"""Signs of a lack of memory in an error's summary, which may name its class or quote CUDA."""
_HARDWARE_SIGNS = ("ECC error", "NVLink", "unknown error", "busy or unavailable", "out of memory")
"""The CUDA errors that say nothing against the user's data or code."""


class LossKind(enum.Flag):
    """What went wrong. Kinds combine: a link that broke for lack of memory is `LINK | MEMORY`."""

    OTHER = 0
    """None of the kinds below. For example, the worker was killed, or froze."""
    LINK = enum.auto()
    """A transfer failed or timed out. The worker is alive, and its GPU runs what was queued."""
    TRIAL_TRANSFER = enum.auto()
    """With `LINK`: in the trial, NCCL connected, but then hung or gave wrong values."""
    DEVICE = enum.auto()
    """Every CUDA call fails in the worker's process."""
    KERNEL = enum.auto()
    """With `DEVICE`: the user's data or code made a kernel fail, and would on any other device."""
    MEMORY = enum.auto()
    """An allocation failed at a point where the worker could not recover."""


class TrialTransferFailed(LinkBroken):
    """In the trial, NCCL connected, but a collective hung or gave wrong values."""


class Cause(NamedTuple):
    """Why a worker was lost, in a form that can be sent to the controller from any host."""

    text: str
    """Completes "the worker on cuda:1 ...", as in "was killed by SIGKILL"."""
    kind: LossKind = LossKind.OTHER
    link_error: str = ""
    """For a lost link: the error that broke the link, without the rest of `text`."""

    @classmethod
    def quoting(cls, text: str, kind: LossKind = LossKind.OTHER, link_error: str = "") -> Self:
        """Make a cause whose text quotes an error. Adds `MEMORY` if the error is of that kind."""
        if any(sign in text for sign in _QUOTED_OOM_SIGNS):
            kind |= LossKind.MEMORY
        return cls(text, kind, link_error)

    @classmethod
    def of_link(cls, error: BaseException) -> Self:
        """Classify an error that has left other replicas waiting in a transfer."""
        kind = LossKind.LINK
        summary = one_line(error)
        if isinstance(error, TrialTransferFailed):
            kind |= LossKind.TRIAL_TRANSFER
        return cls.quoting(f"lost its link ({summary})", kind, summary)

    @classmethod
    def of_device(cls, error: BaseException) -> Self:
        """Classify the error with which every call to a ruined GPU fails."""
        kind = LossKind.DEVICE
        message = one_line(error).partition(": ")[2]  # Without the error's class.
        if not any(sign in message for sign in _HARDWARE_SIGNS):
            kind |= LossKind.KERNEL
        return cls.quoting(f"lost its device ({message})", kind)

    def encode(self) -> bytes:
        """Serialize the cause. The result has no zero byte, so zero bytes can frame it."""
        fields = self.text, self.kind.value, self.link_error
        return json.dumps(fields, ensure_ascii=False).encode(errors="replace")

    @classmethod
    def decode(cls, data: bytes) -> Self:
        text, kind, link_error = json.loads(data)
        return cls(text, LossKind(kind), link_error)


class WorkerLost(Setback):
    """A worker died, froze or gave up. The pool is stopped by the time this leaves a session.

    Rank 0 means the pool as a whole, or the trial process during the trial. The arguments after the
    rank are the fields of a `Cause`.
    """

    def __init__(
        self, rank: int, cause: str, kind: LossKind = LossKind.OTHER, link_error: str = ""
    ) -> None:
        super().__init__(rank, cause)
        self.rank = rank
        self.cause = cause
        self.kind = kind
        self.link_error = link_error

    def copy(self) -> "WorkerLost":
        """Return the same loss without its traceback, whose frames hold activations."""
        return WorkerLost(self.rank, self.cause, self.kind, self.link_error)

    @property
    def out_of_memory(self) -> bool:
        return LossKind.MEMORY in self.kind


def one_line(error: BaseException) -> str:
    """Summarize an error in one line. For a `LinkBroken`, summarize the error behind it."""
    while isinstance(error, LinkBroken) and error.__cause__ is not None:
        error = error.__cause__
    first, *rest = str(error).strip().splitlines() or [""]
    if "Last error:" in rest[:-1]:  # Torch puts NCCL's own explanation on the line after this.
        explanation = rest[rest.index("Last error:") + 1]
        first = f"{explanation}; {first}"
    if not isinstance(error, LinkBroken):
        first = f"{type(error).__name__}: {first}"
    return first[:300]

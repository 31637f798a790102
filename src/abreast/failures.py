"""Every way in which a split call can stop early, and who catches it.

    failure         raised by                       caught by        which then
    Refusal         anything that rules out a split the dispatcher   runs the call whole
    Raised          the vote                        the dispatcher   runs it whole, to get one
                                                                     device's own error
    Retry           any step of a pass              `retry`          applies the remedy, and repeats
    NotShipped      a `Withheld` object             `retry`          sends the object, or refuses
    OutOfRoom       the vote, or an allocation      `retry`          moves rows, or raises
    WorkerLost      the pool, after a restart       `retry`          repeats the pass
    LinkBroken      `transport.groups`              the pool         restarts the workers
    Abandoned       a meeting of the replicas       the vote         counts a vote with no result
    HandlerOverdue  `pool.signal_handlers`          `runtime.turns`  runs the script's signal
                                                                     handlers, and repeats

A forward is rolled back before any of them leaves `forward_pass`. In a backward pass it is too late
to run the call whole, so `SplitGraph` replays the forward instead, or raises an ordinary error.

None derives from `Exception`, so that no `except Exception` in a model's code swallows one.
"""

import enum
from collections.abc import Hashable, Sequence


class Setback(BaseException):
    """The base of the failures that `retry` may recover from."""


class CleanStop(Setback):
    """The base of the failures after which the workers are still of use."""


class Refusal(CleanStop):
    """The call cannot be split. It runs on home, and the module calls in it get their own chance.

    Args:
        reason: Completes "the model is not split because ...".
        where: The user's file and line.
        fix: What the user can change.
        expected: Nothing is wrong, as with a batch of one. It is reported, but nobody is warned.
        submodules_too: The module calls inside it stay whole as well.
        lasting: It holds for later calls of the same kind too, so they are not tried.
    """

    def __init__(
        self,
        reason: str,
        where: str | None = None,
        fix: str | None = None,
        *,
        expected: bool = False,
        submodules_too: bool = False,
        lasting: bool = True,
    ) -> None:
        super().__init__(reason)
        self.reason, self.where, self.fix = reason, where, fix
        self.expected, self.submodules_too, self.lasting = expected, submodules_too, lasting


SET_ORDER_FIX = (
    "If it loops over a set, whose order differs between processes, sort the set. "
    "For a set of strings you can also start Python with PYTHONHASHSEED=0."
)


def setup_refusal(what: str, where: str | None = None) -> Refusal:
    """The refusal for something that a model usually does in its first call only."""
    return Refusal(f"it {what}", where, expected=True, submodules_too=True, lasting=False)


class Remedy(enum.Enum):
    """What the next attempt at a call has to do differently."""

    GATHER_MODULE = "gather the arguments of a module, and shard nothing inside it"
    GATHER_KERNEL = "gather the operands of a hand-written Function or another opaque kernel"
    PROVE_KERNEL = "try an opaque kernel on parts again, since the state that it reads has changed"
    NO_REGION = "run a module under the view, not as a region"
    NO_REGIONS = "run all modules under the view"
    PROVE_REGIONS = "prove the regions anew"
    PROVE_FIRST = "prove a compiled model's regions in extra attempts, before one is committed"
    NO_CUTS = "cut no argument before an op asks for it"
    NO_BUNDLES = "give each weight a leaf as its stand-in"
    MAKE_WRITABLE = "treat a weight that the call writes to as a writable one"
    MAKE_EDITABLE = "give each replica a private copy of an argument that the call writes to"
    AWAIT_WEIGHTS = "wait for all weights before the call starts"
    RESEND_WEIGHTS = "send weights that were edited unseen"
    CHECK_EDITS_FIRST = "look for edits of the call's tensors before its backward, and not after"
    WATCH_MORE = "watch the Python state that newly seen code can read, and send it"
    TRACE = "record which functions run, since a worker may lack some state that one of them reads"
    RESEND_ALL = "send the whole model again, and take Python values from home"


class Retry(CleanStop):
    """The attempt cannot go on, but one with this remedy, applied to this subject, may."""

    def __init__(self, remedy: Remedy, subject: Hashable = None, where: str | None = None) -> None:
        super().__init__(remedy, subject, where)
        self.remedy, self.subject, self.where = remedy, subject, where


class NotShipped(CleanStop):
    """The model's code has used an object that stayed at home."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


class OutOfRoom(CleanStop):
    """Some replicas ran out of memory, and nothing else went wrong."""

    def __init__(self, ranks: Sequence[int], error: BaseException, *, for_weights: bool = False):
        super().__init__()
        self.ranks, self.error, self.for_weights = ranks, error, for_weights


class Raised(CleanStop):
    """Code raised on a replica. Only a whole run can tell whether one device would raise too."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error

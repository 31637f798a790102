"""Every way in which a split call can stop early, and who catches it.

    failure      raised by                         caught by             which then
    Refusal      anything that rules a split out   api.dispatch          runs the call whole
    Retry        the view, a region, the vote      runtime.call          learns, and runs it again
    NotShipped   a worker's stand-in for an object api.dispatch          sends it, or refuses
    OutOfRoom    the vote                          runtime.call          moves rows, or raises
    Raised       the vote                          api.dispatch          runs it whole, to get one
                                                                         device's own error
    Abandoned    pool.session, in a meeting        the replica's phase   votes without a result
    LinkBroken   transport.groups                  pool.pool             restarts the workers
    WorkerLost   pool.pool, after that restart     runtime.call          runs the call again

A call is rolled back before any of them leaves `runtime.call`. In a backward pass it is too late to
run whole, so `runtime.backward` repeats the forward instead, or raises an ordinary error.

None derives from `Exception`, so that no `except Exception` in a model's code swallows one.
"""

import enum
from collections.abc import Hashable, Sequence


class Interruption(BaseException):
    """The base of the failures after which the workers are still of use."""


class Refusal(Interruption):
    """The call cannot be split. It runs on home, and the module calls in it get their own chance.

    Args:
        reason: Completes "the model is not split because ...".
        where: The user's file and line.
        fix: What the user can change.
        expected: Nothing is wrong, as with a batch of one. It is reported, but nobody is warned.
        parts_too: The module calls inside it stay whole as well.
        lasting: It holds for later calls of the same kind too, so they are not tried.
    """

    def __init__(
        self,
        reason: str,
        where: str | None = None,
        fix: str | None = None,
        *,
        expected: bool = False,
        parts_too: bool = False,
        lasting: bool = True,
    ) -> None:
        super().__init__(reason)
        self.reason, self.where, self.fix = reason, where, fix
        self.expected, self.parts_too, self.lasting = expected, parts_too, lasting


SET_ORDER_FIX = (
    "If it loops over a set, whose order differs between processes, sort the set. "
    "For a set of strings you can also start Python with PYTHONHASHSEED=0."
)


def sets_up(what: str, where: str | None = None) -> Refusal:
    """The refusal for something that a model usually does in its first call only."""
    return Refusal(f"it {what}", where, expected=True, parts_too=True, lasting=False)


class Remedy(enum.Enum):
    """What the next attempt at a call has to do differently."""

    GATHER_MODULE = "gather the arguments of a module, and shard nothing inside it"
    GATHER_KERNEL = "gather the operands of a hand-written Function"
    NO_REGION = "run a module under the view, not as a region"
    NO_REGIONS = "run all modules under the view"
    PROVE_REGIONS = "prove the regions anew"
    NO_CUTS = "cut no argument before an op asks for it"
    NO_BUNDLES = "give each weight a leaf as its stand-in"
    COPY_TENSOR = "keep a copy of a tensor of the model, which the call writes to"
    AWAIT_WEIGHTS = "wait for all weights before the call starts"
    RESEND_WEIGHTS = "send weights that were edited unseen"
    WATCH_MORE = "watch the Python state that newly seen code can read, and send it"
    TRACE = "record which functions run, since a worker may lack some state that one of them reads"
    RESEND_ALL = "send the whole model again, and take Python values from home"


class Retry(Interruption):
    """The attempt cannot go on, but one with this remedy, applied to this subject, may."""

    def __init__(self, remedy: Remedy, subject: Hashable = None, where: str | None = None) -> None:
        super().__init__(remedy, subject, where)
        self.remedy, self.subject, self.where = remedy, subject, where


class NotShipped(Interruption):
    """A forward used something that stayed at home. Its argument is that thing's name."""


class OutOfRoom(Interruption):
    """Some replicas ran out of memory, and nothing else went wrong."""

    def __init__(self, ranks: Sequence[int], error: BaseException, *, for_weights: bool = False):
        super().__init__()
        self.ranks, self.error, self.for_weights = ranks, error, for_weights


class Raised(Interruption):
    """Code raised on a replica. Only a whole run can tell whether one device would raise too."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error

"""All that it takes to run a backward pass again, long after its graph has been freed."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from operator import is_

from torch import Tensor

from abreast.mirror.settings import Generators, Modes
from abreast.parameters.freshness import BroadcastBucket, digest_later
from abreast.runtime.controller.backward import BackwardRequest, Route, SavedForward, backward_pass
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.saved_arguments import SavedArguments
from abreast.runtime.messages import BackwardOrders
from abreast.transport.interface import Reduction


class PassRecord:
    """The arguments of a call, and the `grad_outputs` and settings of its backward.

    Args:
        depends_on_rows: Other shares would give other numbers, as with dropout.
    """

    def __init__(
        self,
        call: SplitCall,
        arguments: SavedArguments,
        saved: SavedForward,
        request: BackwardRequest,
        orders: BackwardOrders,
        *,
        depends_on_rows: bool,
    ) -> None:
        self.orders = orders
        self._call = copy.copy(call)  # The call itself may be retired, and lose its snapshot.
        self._arguments, self._depends_on_rows = arguments, depends_on_rows
        self._rows = saved.rows
        self._committed = saved.committed
        self._buckets = saved.broadcast_buckets
        # Autograd may add to a `grad_output` in place, once this pass has ended.
        grad_outputs = {i: x.detach().clone() for i, x in request.grad_outputs.items()}
        self._request = request._replace(grad_outputs=grad_outputs, has_effects=False)
        home, backward_runs_code = call.context.home, saved.replica.view.findings.backward_runs_code
        self._torch_modes, self._writable = Modes.here(home), call.weights.back_up()
        self._changes = call.snapshot.own_changes() if backward_runs_code else {}
        self._generators = Generators.here(home) if backward_runs_code else None
        self._checksums: list[list[Tensor]] = []
        kept = *grad_outputs.values(), *self._writable, *call.backup
        self.nbytes = arguments.nbytes + sum(x.numel() * x.itemsize for x in kept)

    def note_weights(self) -> None:
        """Record the weights' checksums, which the pass has just shown to be current."""
        self._checksums = _broadcast_checksums(self._buckets)

    def had_weights_of(self, buckets: Sequence[BroadcastBucket]) -> bool:
        """`has_same_weights`, just after a forward. It costs nothing if that has sent no weight."""
        now = _broadcast_checksums(buckets)
        is_same_broadcast = len(now) == len(self._checksums) and all(map(is_, now, self._checksums))
        return is_same_broadcast or self.has_same_weights()

    def has_same_weights(self) -> bool:
        """Whether the weights have the values that they had in the pass."""
        if not self._buckets:
            return True
        now = digest_later(bucket.checksum() for bucket in self._buckets)
        return now() == digest_later(self._checksums)()

    def replay_forward(self) -> SavedForward:
        """Build the replicas' graphs again."""
        attempt = self._arguments.replay(self._call, self._rows)
        if self._depends_on_rows and attempt.rows != self._rows:
            raise self._call.cannot_replay("its random numbers or statistics depend on its shares")
        return SavedForward.of(attempt, self._committed)

    def replay_backward(self, saved: SavedForward, route: Route) -> Reduction:
        """Run the pass on those graphs, with no effect but on the reduction that is returned."""
        with self._as_it_was():
            sums = backward_pass(self._call, saved, self._request, route, timed=False).bucket_sums
        assert sums is not None
        return sums.reduction

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """Put back the Python state, the buffers and the generators that the pass has seen."""
        call, home = self._call, self._call.context.home
        with (
            call.snapshot.reinstated(),
            Generators.preserved(home),
            self._torch_modes.entered(home, home),
        ):
            call.snapshot.apply(self._changes)
            if self._generators:
                self._generators.restore(home)
            present = call.weights.back_up()
            try:
                call.weights.restore(self._writable)
                yield
            finally:
                call.weights.restore(present)


def _broadcast_checksums(buckets: Sequence[BroadcastBucket]) -> list[list[Tensor]]:
    return [bucket.last_broadcast().checksum for bucket in buckets]

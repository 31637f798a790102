"""What the attempts at one split forward have in common, and how one follows from a failed one.

An attempt may write to the model, as BatchNorm does. Until the commit, that can be rolled back.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.balancing.clock import finished_times
from abreast.balancing.ledger import record_times
from abreast.devices.health import device_error
from abreast.failures import NotShipped, OutOfRoom, Refusal, Remedy, Retry, Setback
from abreast.mirror.settings import Modes, ProcessEnvironment
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Lineage
from abreast.parameters.weights import Weights
from abreast.pool import WorkerLost
from abreast.runtime.controller.exchange import out_of_room_on_home
from abreast.runtime.controller.generators import CallGenerators
from abreast.runtime.controller.plan import CallContext, Plan
from abreast.runtime.replica.editable import Editable
from abreast.runtime.replica.replica import Replica
from abreast.sharding.placement import Shard

Rows = dict[int, int]
"""How many rows of the batch each device gets, by rank. Home is first."""

ROWS_WHEN_UNKNOWN = 60
"""Where no argument shows the batch's size, shares are counted in so many units for each device."""
PROOFS_IN_A_ROW, ROUNDS_OF_PROOFS = 5, 2
"""Limits for the attempts in `Mode.PROOF`, within one call."""

_SHARD_THE_OPTIMIZER = (
    " Or pass shard_optimizer=True, which spreads the gradients and the optimizer's state over "
    "the devices."
)

awaiting_backward: "weakref.WeakSet[SplitCall]" = weakref.WeakSet()
"""The committed calls of compiled models that have had no backward yet. An attempt that was rolled
back must not count, though Dynamo's garbage may keep its replica alive."""


class Mode(enum.Enum):
    """What an attempt at a forward is for."""

    NORMAL = "the script's call, which is committed"
    EXACT = "a run for an audit or `verify`, with one device's random draws and BatchNorm"
    DRY_RUN = "a run for an audit that goes as the script's call does, and is rolled back"
    PROOF = "an extra run that proves the regions of a compiled model, and is rolled back"
    REPLAY = "a committed call that is run again, for its backward or for an output that was lost"


class SplitCall:
    """One call that is being split. `retry(partial(forward_pass, call), call.recover)` runs it.

    It outlives its commit, with the snapshot and the generators that it began with, for a replay.

    Args:
        wanted_mode: The mode of the attempt that the caller wants.
        rows: The rows to try first. By default the plan's balancer deals them.
        truncated_dims: If an audit runs on the batch's first rows only: by position, the dimension
            along which each argument was shortened.
    """

    def __init__(
        self,
        context: CallContext,
        plan: Plan,
        wanted_mode: Mode = Mode.NORMAL,
        rows: Rows | None = None,
        truncated_dims: Mapping[int, int] | None = None,
    ) -> None:
        self.context = context
        self.plan = plan
        self.wanted_mode = wanted_mode
        self.truncated_dims = truncated_dims
        self.torch_modes = Modes.here(context.home)
        self.environment = ProcessEnvironment.here()
        self.generators = CallGenerators(context.pool, context.contested_generators)
        tensors = context.arguments.tensors
        self.batch_size = plan.batch.size(tensors)
        self.total_rows = self.batch_size
        if self.batch_size <= 1:
            self.total_rows = ROWS_WHEN_UNKNOWN * len(context.pool.devices)
        self.elements = max(sum(map(Tensor.numel, tensors)), 1)
        """The size of the arguments, by which the balancer compares calls."""

        # The rest belongs to the latest attempt.
        self.mode = wanted_mode
        self.rows: Rows = rows or {}
        """Empty if the next attempt has to deal them."""
        self.cuts: Sequence[Shard | None] = ()
        """For each tensor argument: how it is sharded before it is sent, if it is."""
        self.rows_of_cuts: tuple[int, ...] = ()
        """The rows that `cuts` was made for."""
        self.editable: Editable = {}
        self.snapshot: Snapshot
        self.lineage: Lineage
        self.weights: Weights
        self.backup: list[Tensor] = []
        """The values of the writable weights before the call."""
        self.replica: Replica | None = None
        """Home's, until the attempt is committed or rolled back."""
        self.will_retire = self.is_retired = False
        """Whether the call will drop, or has dropped, its snapshot, which ends any replay. It does
        so if hooks keep its outputs, after its last backward or many calls. See `keeping`."""
        self.deferred: Sequence[int] = ()
        """The positions of the committed outputs that have stayed on the replicas."""
        self._versions: list[int] = []
        self._proofs_left = self._rounds_of_proofs = 0

    def use(self, snapshot: Snapshot) -> None:
        """Have the next attempts run on the tracker's current snapshot, which has no obstacle."""
        self.snapshot = snapshot
        self.lineage = self.context.tracker.lineage

    def renew_snapshot(self) -> None:
        """Take a new snapshot for the next attempts, or raise `Refusal`.

        Each attempt and each audit may find more Python state, and with it a new obstacle.
        """
        self.use(self.context.current_snapshot())
        if found := self.context.obstacles.find(self.snapshot, self.lineage.walk):
            # The next call finds it before it starts, and stays whole for as long as it holds.
            raise Refusal(found.refusal.reason, found.refusal.where, lasting=False)

    @contextlib.contextmanager
    def attempting(self) -> Iterator[None]:
        """Surround an attempt: deal its rows, back up the weights, and roll back if it fails."""
        if self.mode is not Mode.REPLAY:
            self.mode = Mode.PROOF if self._proofs_left else self.wanted_mode
            earlier_weights = self.plan.weights
            self.weights = self.plan.weights_for(self.snapshot)
            has_new_layout = self.weights is not earlier_weights
            if has_new_layout and self.context.tracker.reset_if_weights_gained_state(self.snapshot):
                raise Retry(Remedy.WATCH_MORE)
        if not self.rows or not self.rows.keys() <= {*self.context.pool.ranks}:
            self.rows = self.deal()
        if self.mode is not Mode.REPLAY:
            with out_of_room_on_home():
                self.backup = self.weights.back_up()
        try:
            yield
        except BaseException:
            # The replicas have stopped at different points, so their regions may differ.
            self.plan.region_policy.forget_regions()
            if device_error(self.context.home) is None:
                self.roll_back()
            raise

    def deal(self) -> Rows:
        """Ask the balancer how many rows each device gets."""
        record_times(0, finished_times())
        ranks, by_speed = self.context.pool.ranks, self.context.options.balances_by_speed
        balancer = self.plan.balancer
        rows = balancer.rows(self.total_rows, self.elements, ranks, balances_by_speed=by_speed)
        return rows or {0: self.total_rows}

    def conclude(self, could_prove_more: bool) -> None:
        """End an attempt that has worked. Raises `Retry` if regions have to be proven first.

        Eager regions are proven in later calls. A compiled model cannot wait for those, since only
        its regions are compiled.
        """
        if self.mode is Mode.REPLAY:
            return
        if self.mode is Mode.PROOF:
            self._proofs_left = self._proofs_left - 1 if could_prove_more else 0
        elif could_prove_more and self._may_start_proofs():
            self._proofs_left = PROOFS_IN_A_ROW
            self._rounds_of_proofs += 1
        else:
            self._versions = self._weight_versions()
            # Ask now what the workers have drawn, since an audit's backward may draw too.
            if self.mode is not Mode.NORMAL:
                self.generators.ask_workers()
            return
        self.roll_back()
        raise Retry(Remedy.PROVE_FIRST)

    def _may_start_proofs(self) -> bool:
        return (
            self.wanted_mode is not Mode.EXACT
            and self._rounds_of_proofs < ROUNDS_OF_PROOFS
            and self.plan.region_policy.affords_proof(self.plan.calls_using_workers)
        )

    def roll_back(self) -> None:
        """Undo the latest attempt: its writes to Python state and weights, and its random draws."""
        if (replica := self.replica) is not None:
            self.replica = None
            replica.undo_writes()
        self.weights.restore(self.backup)
        self.torch_modes.restore(self.context.home)
        self.generators.roll_back()

    def recover(self, failure: Setback) -> bool:
        """Prepare the next attempt. Returns False if this failure rules out a split."""
        if isinstance(failure, OutOfRoom):
            if self.wanted_mode is Mode.EXACT or not self.free_memory(failure):
                self.make_room(failure, self.rows)
        elif isinstance(failure, WorkerLost):
            if failure.out_of_memory and len(self.rows) > 1:
                error = torch.OutOfMemoryError(failure.cause)
                self.make_room(OutOfRoom([failure.rank], error), self.rows)
        elif isinstance(failure, Retry | NotShipped):
            self._learn(failure)
        else:
            return False
        return True

    def _learn(self, failure: Retry | NotShipped) -> None:
        remedy = failure.remedy if isinstance(failure, Retry) else None
        if remedy is Remedy.PROVE_FIRST:
            return
        if remedy is Remedy.NO_CUTS and self.truncated_dims:
            raise Refusal("it needs an argument whole") from None
        self.plan.learn(failure, self.context)
        # The plan has forgotten its regions, and a compiled model needs them at once.
        is_compiled = self.plan.region_policy.backends and self.wanted_mode is not Mode.EXACT
        self._proofs_left = PROOFS_IN_A_ROW if is_compiled else 0
        self.renew_snapshot()

    def free_memory(self, failure: OutOfRoom) -> bool:
        """Give up what only saves time, before any rows move. Returns whether there was any."""
        on_workers = any(failure.ranks)
        freed = [each.give_up_memory(on_workers=on_workers) for each in self.plan.store.expendable]
        return any(freed)

    def make_room(self, failure: OutOfRoom, rows: Rows) -> None:
        """Have the next attempt move rows off the full devices. Raises if nothing else fits."""
        balancer, pool = self.plan.balancer, self.context.pool
        if self.wanted_mode is Mode.EXACT:
            raise failure.error
        # An index out of range ruins a GPU's context. Find out before its row moves to another GPU.
        pool.synchronize()
        for rank in failure.ranks:
            count = 1 if failure.for_weights else rows[rank]
            balancer.memory.fails(rank, count, self.elements / self.total_rows)
        self.rows = {}
        if balancer.rows(self.total_rows, self.elements, pool.ranks, balances_by_speed=False):
            return
        balancer.memory.failed.clear()  # Memory may be freed before the next call.
        tried = ", ".join(f"{count} on {pool.launcher.label(rank)}" for rank, count in rows.items())
        fitted = "No batch has fitted yet."
        if largest := balancer.memory.largest_batch:
            fitted = f"The largest batch known to fit is {largest}."
        to_shard = "" if self.context.options.shard_optimizer else _SHARD_THE_OPTIMIZER
        raise torch.OutOfMemoryError(
            f"abreast: a batch of {self.total_rows} does not fit on these devices, however it is "
            f"shared. The last try was {tried}. {fitted} "
            f"Use a smaller batch, and accumulate gradients to keep its effective size.{to_shard}"
        ) from failure.error

    def retire(self) -> None:
        """Let go of the snapshot of a committed call, which then cannot be replayed."""
        self.is_retired = True
        del self.snapshot, self.lineage

    def weights_have_changed(self) -> bool:
        """Whether the script has edited a weight since this call, which rules out a replay."""
        return self._weight_versions() != self._versions or bool(self.weights.rebound())

    def _weight_versions(self) -> list[int]:
        return [*map(torch_private.raw_version, self.weights.stand_ins.all.values())]

    def cannot_replay(self, reason: str) -> RuntimeError:
        name = self.context.name
        return RuntimeError(f"abreast: a call of {name} has to be repeated, but {reason}.")

"""Large results that stay on their replicas until something reads them.

A language model returns its logits beside the loss, and most steps never look at them. Gathering
them would put every replica's share on the home device.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from abreast import torch_private
from abreast.execution.call import SplitCall
from abreast.execution.exchange import Exchange
from abreast.execution.outcome import Outcome
from abreast.runtime.turns import exclusive
from abreast.execution.values.ports import Spread
from abreast.pool import WorkerLost
from abreast.transport.freshness import optimizer_steps
from abreast.transport.packing import total_bytes

LARGE_BYTES = 1 << 20

_unread: weakref.WeakSet["Remainder"] = weakref.WeakSet()


def to_gather(call: SplitCall, outcome: Outcome) -> list[int]:
    """The outputs to gather at once: all, unless there is a loss among them."""
    outputs, specs = outcome.outputs, {at: report.specs for at, report in outcome.reports.items()}
    joined = (specs[0][port.parts[0]] for port in outputs if port.spread is Spread.JOINED)
    has_loss = any(not spec.shape and spec.dtype.is_floating_point for spec in joined)
    if (
        not (has_loss and call.plan.leaves_results)
        or outcome.reports[0].assigned
        or len(specs) == 1
    ):
        return list(range(len(outputs)))
    return [
        at
        for at, port in enumerate(outputs)
        if port.spread is not Spread.CUT
        or specs[0][port.parts[0]].on_host
        or specs[0][port.parts[0]].sparse
        or total_bytes([specs[rank][part] for rank, part in port.parts.items()]) < LARGE_BYTES
    ]


class Remainder:
    """The outputs of one call that are still on the replicas."""

    def __init__(self, call: SplitCall, outcome: Outcome, positions: list[int]) -> None:
        self._call, self._outcome, self._positions = call, outcome, positions
        self._weights = self._weights_now()
        _unread.add(self)

    def _weights_now(self) -> Any:
        state = self._call.snapshot.tensors
        # A fused optimizer moves no version, so its steps are counted too.
        return optimizer_steps(), [torch_private.version(x) for x in state if x.requires_grad]

    def stand_in(self, position: int) -> Tensor:
        port = self._outcome.outputs[position]
        spec = self._outcome.reports[0].specs[port.parts[0]]
        shape = list(spec.shape)
        shape[port.axis.dim] = sum(port.extents.values())
        return Deferred(self, position, shape, spec.dtype, self._call.home)

    def read(self, position: int) -> Tensor:
        call = self._call
        call.plan.leaves_results = False
        with exclusive(), torch_private.with_modes():
            while position not in self._outcome.tensors:
                if self._outcome.results.lost:
                    self._repeat(position)
                    continue
                try:
                    with Exchange.opened(
                        call.pool, tuple(self._outcome.rows), call.ledger
                    ) as exchange:
                        if not self._outcome.results.lost:
                            self._outcome.gather(exchange, [position])
                except WorkerLost:
                    continue
        return self._outcome.tensors[position]

    def _repeat(self, position: int) -> None:
        if self._weights_now() != self._weights:
            raise RuntimeError(
                f"abreast: an output of {self._call.name} was lost with its worker before it was "
                "read, and the weights have changed since. The loss and the step are intact. "
                "Read such outputs before optimizer.step()."
            )
        read = self._outcome.tensors
        self._outcome = self._call.replay(lambda _: [position], self._outcome.rows).outcome
        self._outcome.tensors.update(read)

    def rescue(self) -> None:
        if not self._outcome.results.lost:
            leaves_results = self._call.plan.leaves_results
            for position in self._positions:
                self.read(position)
            self._call.plan.leaves_results = leaves_results


def rescue_all() -> None:
    """Gather what is still unread, before the workers are ended on purpose."""
    for remainder in list(_unread):
        remainder.rescue()


def outputs_of(call: SplitCall, outcome: Outcome) -> list[Tensor]:
    missing = [at for at in range(len(outcome.outputs)) if at not in outcome.tensors]
    outputs = dict(outcome.tensors)
    if missing:
        remainder = Remainder(call, outcome, missing)
        outputs.update((at, remainder.stand_in(at)) for at in missing)
    return [outputs[at] for at in sorted(outputs)]


class Deferred(Tensor):
    """A tensor whose values are fetched by the first operation that needs them."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    _source: tuple[Remainder, int] | None
    _fetched: Tensor

    def __new__(
        cls, remainder: Remainder, position: int, shape: Sequence[int], dtype: Any, device: Any
    ) -> "Deferred":
        tensor = torch_private.tensor_without_data(cls, shape, dtype, device)
        tensor._source = remainder, position
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def values_now(self) -> Tensor:
        if self._source is not None:
            remainder, position = self._source
            self._fetched, self._source = remainder.read(position).contiguous(), None
        return self._fetched

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def real(value: Any) -> Any:
            return value.values_now() if isinstance(value, Deferred) else value

        plain_args, plain_kwargs = torch_private.map_tensors(real, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if args and result is plain_args[0] else result

    # What follows reads memory without going through the dispatcher.

    def plain(self) -> Tensor:
        """An ordinary tensor with the same memory and history."""
        return self.view_as(self)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.plain().__deepcopy__(memo)

    def __dlpack__(self, **options: Any) -> Any:
        return self.plain().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.values_now().tolist()

    def data_ptr(self) -> int:
        return self.values_now().data_ptr()

    def untyped_storage(self) -> Any:
        return self.values_now().untyped_storage()

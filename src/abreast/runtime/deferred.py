"""Large outputs that stay on their replicas until something reads them.

A language model returns its logits beside the loss, and most steps never look at them. Gathering
them would put every replica's share on the home device.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.failures import Interruption, OutOfRoom, Raised
from abreast.pool import WorkerLost
from abreast.runtime.attempt import Attempt
from abreast.runtime.call import SplitCall
from abreast.runtime.exchange import Exchange
from abreast.runtime.kept import Kept
from abreast.runtime.replica import Reply
from abreast.runtime.requests import Fetch
from abreast.runtime.routes import Collection, Part
from abreast.runtime.turns import run_exclusively
from abreast.sharding.placement import shape_of, strides_like
from abreast.transport.freshness import optimizer_steps
from abreast.transport.link import Link

_LOST = (
    "abreast: an output of {name} was lost with its worker before it was read, and the weights "
    "have changed since. The loss and the step are intact. Read such outputs before "
    "optimizer.step()."
)
_unread: weakref.WeakSet["Remainder"] = weakref.WeakSet()


class Remainder:
    """The outputs of one call that are still on the replicas."""

    def __init__(self, call: SplitCall, attempt: Attempt, kept: Kept) -> None:
        self._call, self._kept, self._steps = call, kept, optimizer_steps()
        self._read: dict[int, Tensor] = {}
        self._adopt(attempt)
        _unread.add(self)

    def _adopt(self, attempt: Attempt) -> None:
        self._rows, self._held = attempt.rows, attempt.remainder
        pairs = enumerate(zip(attempt.results.tensors, attempt.results.spreads, strict=True))
        self._parts = {
            at: Part(x.detach(), spread) for at, (x, spread) in pairs if at not in attempt.outputs
        }

    def read(self, position: int) -> Tensor:
        return run_exclusively(lambda: self._fetch_or_replay(position))

    def _fetch_or_replay(self, position: int) -> Tensor:
        call = self._call
        with torch_private.with_modes(), torch.no_grad():
            while position not in self._read:
                if self._held.lost:
                    # A fused optimizer moves no version, so its steps are counted too.
                    if optimizer_steps() != self._steps:
                        raise RuntimeError(_LOST.format(name=call.job.name))
                    attempt = self._kept.replay(call, self._rows)
                    self._adopt(attempt)
                    self._read = attempt.outputs | self._read
                    continue
                try:
                    self._fetch(position)
                except WorkerLost:
                    continue
                except (Raised, OutOfRoom) as failure:
                    raise failure.error from None
                except Interruption as failure:
                    raise RuntimeError(
                        f"abreast: an output of {call.job.name} cannot be read."
                    ) from failure
        return self._read[position]

    def _fetch(self, position: int) -> None:
        job = self._call.job
        with Exchange.opened(job.pool, tuple(self._rows), job.ledger) as exchange:
            if self._held.lost:
                return
            exchange.session.send(dict.fromkeys(exchange.workers, Fetch(self._held.key, position)))

            def own_part() -> tuple[Reply, list[Tensor]]:
                link = Link(0, len(exchange.team))
                with link.opened(exchange.transport, exchange.session, deque()):
                    collection = Collection(link, [self._parts[position]], job.home, encloses=False)
                return (0, b"", []), collection.finish({})

            (whole,), _ = exchange.vote(own_part)
        self._read[position] = whole
        del self._parts[position]

    def rescue(self) -> None:
        for position in () if self._held.lost else [*self._parts]:
            self.read(position)

    def read_for_the_script(self, position: int) -> Tensor:
        self._call.plan.defers = False  # It reads such outputs, so leaving them only costs time.
        return self.read(position)


def rescue_all() -> None:
    """Gather what is still unread, before the workers are ended on purpose."""
    for remainder in list(_unread):
        remainder.rescue()


def with_stand_ins(call: SplitCall, attempt: Attempt, kept: Kept | None) -> dict[int, Tensor]:
    outputs, inner = dict(attempt.outputs), attempt.results.tensors
    if len(outputs) < len(inner):
        assert kept is not None
        remainder = Remainder(call, attempt, kept)
        for at in {*range(len(inner))} - {*outputs}:
            shape = shape_of(inner[at])
            outputs[at] = Deferred(
                functools.partial(remainder.read_for_the_script, at),
                shape,
                strides_like(inner[at], shape),
                inner[at],
            )
    return outputs


class Deferred(Tensor):
    """A tensor whose values are fetched by the first operation that needs them."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION
    _read: Callable[[], Tensor]
    _device: torch.device
    _fetched: Tensor | None = None

    def __new__(
        cls, read: Callable[[], Tensor], shape: Sequence[int], strides: Sequence[int], like: Tensor
    ) -> "Deferred":
        tensor: Deferred = torch_private.tensor_without_data(cls, shape, strides, like.dtype)
        tensor._read, tensor._device = read, like.device
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    def fetched(self) -> Tensor:
        if self._fetched is None:
            self._fetched = self._read()
            vars(self).pop("_read", None)  # A signal handler may have read it meanwhile.
        return self._fetched

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0]._device
        stand_ins: dict[int, Deferred] = {}

        def real(value: object) -> object:
            if not isinstance(value, Deferred):
                return value
            if value._fetched is None:
                # Autograd and autocast are off down here, and a replay of the call needs them.
                with torch.overrides.enable_reentrant_dispatch():
                    value.fetched()
            stand_ins[id(value.fetched())] = value
            return value.fetched()

        plain_args, plain_kwargs = torch_private.map_tensors(real, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
            torch_private.set_geometry(args[0], plain_args[0])
        return stand_ins.get(id(result), result)

    def detach(self) -> Tensor:
        """`nn.Parameter` insists that this keeps the class."""
        values = self.fetched().detach()
        return Deferred(lambda: values, self.shape, self.stride(), values)

    # What follows reads memory without going through the dispatcher, or refuses subclasses.

    def plain(self) -> Tensor:
        """An ordinary tensor with the same memory and history."""
        return self.view_as(self)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        plain = self.plain()
        return (
            plain.detach().requires_grad_(self.requires_grad) if self.is_leaf else plain
        ).__deepcopy__(memo)

    def __dlpack__(self, **options: Any) -> Any:
        return self.plain().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def untyped_storage(self) -> Any:
        return self.plain().untyped_storage()

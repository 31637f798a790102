"""Large outputs that stay on their replicas until something reads them.

A language model returns its logits beside the loss, and most steps never look at them. Gathering
them would put every replica's share on the home device.
"""

import copy
import functools
import logging
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.failures import OutOfRoom, Raised, Setback
from abreast.parameters.freshness import optimizer_steps
from abreast.pool import WorkerLost
from abreast.retries import retry
from abreast.runtime import worker
from abreast.runtime.controller.call import SplitCall
from abreast.runtime.controller.exchange import Exchange
from abreast.runtime.controller.forward import Attempt
from abreast.runtime.controller.saved_arguments import SavedArguments
from abreast.runtime.messages import Ballot
from abreast.runtime.replica.collect import Collector
from abreast.runtime.turns import run_exclusively
from abreast.sharding.placement import shape_of, strides_like
from abreast.transport.link import Link

log = logging.getLogger("abreast")

_LOST = (
    "abreast: an output of {name} was lost with its worker before it was read, and the weights "
    "have changed since. The loss and the step are intact. Read such outputs before "
    "optimizer.step()."
)
_unread: weakref.WeakSet["DeferredOutputs"] = weakref.WeakSet()


class DeferredOutputs:
    """The outputs of one call that are still on the replicas, by their positions in its results."""

    def __init__(self, call: SplitCall, attempt: Attempt, arguments: SavedArguments) -> None:
        self._call, self._arguments = call, arguments
        self._optimizer_steps = optimizer_steps()
        self._on_home: dict[int, Tensor] = {}
        self._follow(attempt)
        _unread.add(self)

    def _follow(self, attempt: Attempt) -> None:
        """Note where the parts are, after the forward and after each replay."""
        self._rows, self._on_workers = attempt.rows, attempt.worker_outputs
        positions = {*range(len(attempt.results.tensors))} - attempt.outputs.keys()
        self._own_parts = attempt.results.local_parts(positions)

    def read(self, position: int) -> Tensor:
        """Return a whole output. It is fetched, or computed again if its workers were lost."""
        fetch = functools.partial(self._fetch_or_replay, position)

        def read_without_history() -> Tensor:
            with torch_private.with_modes(), torch.no_grad():
                return retry(fetch, self._recover)

        return run_exclusively(read_without_history)  # Signal handlers keep the script's modes.

    def _recover(self, failure: Setback) -> bool:
        """Allow another try after a lost worker, and raise an ordinary error for anything else."""
        if isinstance(failure, Raised | OutOfRoom):
            raise failure.error from None
        if not isinstance(failure, WorkerLost):
            name = self._call.context.name
            raise RuntimeError(f"abreast: an output of {name} cannot be read.") from failure
        return True

    def _fetch_or_replay(self, position: int) -> Tensor:
        while position not in self._on_home:
            if not self._on_workers.is_lost:
                self._fetch(position)
                continue
            # A replay checks the weights' version counters, but a fused optimizer moves none.
            if optimizer_steps() != self._optimizer_steps:
                raise RuntimeError(_LOST.format(name=self._call.context.name))
            attempt = self._arguments.replay(self._call, self._rows)
            self._follow(attempt)
            self._on_home = attempt.outputs | self._on_home
        return self._on_home[position]

    def _fetch(self, position: int) -> None:
        """Bring one output home from the replicas, unless their parts turn out to be lost."""
        context = self._call.context
        log.debug("fetch of output %d of %s", position, context.name)
        with Exchange.opened(context.pool, tuple(self._rows), context.ledger) as exchange:
            if self._on_workers.is_lost:
                return
            request = functools.partial(worker.send_home, self._on_workers.key, position)
            exchange.session.send(dict.fromkeys(exchange.workers, request))
            link, parts = Link(0, len(exchange.team)), [self._own_parts[position]]
            with exchange.running_on_home():
                with link.opened(exchange.transport, exchange.session, deque()):
                    collector = Collector(link, parts, context.home, in_ballot=False)
                (whole,) = collector.finish({})
                exchange.own_ballot = Ballot()
            exchange.count_votes()
        self._on_home[position] = whole
        del self._own_parts[position]

    def read_all(self) -> None:
        """Fetch the outputs that the workers still have."""
        if not self._on_workers.is_lost:
            for position in [*self._own_parts]:
                self.read(position)

    def read_for_the_script(self, position: int) -> Tensor:
        """Read an output, and stop deferring: if the script reads them, that only costs time."""
        self._call.plan.defers = False
        return self.read(position)


def rescue_all() -> None:
    """Fetch all outputs that are still unread, before the workers are ended on purpose."""
    for outputs in list(_unread):
        outputs.read_all()


def all_outputs(
    call: SplitCall, attempt: Attempt, arguments: SavedArguments | None
) -> dict[int, Tensor]:
    """Return each output by position: the whole tensor, or a `Deferred` if it has not come home."""
    outputs, local = dict(attempt.outputs), attempt.results.tensors
    if len(outputs) < len(local):
        assert arguments is not None
        deferred = DeferredOutputs(call, attempt, arguments)
        for at in {*range(len(local))} - {*outputs}:
            read, shape = functools.partial(deferred.read_for_the_script, at), shape_of(local[at])
            outputs[at] = Deferred(read, shape, strides_like(local[at], shape), local[at])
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
        """Return the values as an ordinary tensor with no history. The first call fetches them."""
        if self._fetched is None:
            self._fetched = self._read()
            vars(self).pop("_read", None)  # A signal handler may have read it meanwhile.
        return self._fetched

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.ops.prim.device.default:
            return args[0]._device
        wrappers: dict[int, Deferred] = {}

        def unwrap(value: object) -> object:
            if not isinstance(value, Deferred):
                return value
            if value._fetched is None:
                # Autograd and autocast are off down here, and a replay of the call needs them.
                with torch.overrides.enable_reentrant_dispatch():
                    value.fetched()
            wrappers[id(value.fetched())] = value
            return value.fetched()

        plain_args, plain_kwargs = torch_private.map_tensors(unwrap, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], Deferred):
            torch_private.set_geometry(args[0], plain_args[0])
        # An in-place op has to return the tensor that it was given.
        return wrappers.get(id(result), result)

    def detach(self) -> Tensor:
        """Detach as another `Deferred`, since `nn.Parameter` insists that the class is kept."""
        values = self.fetched().detach()
        return Deferred(lambda: values, self.shape, self.stride(), values)

    # Torch's versions of the next methods read memory without the dispatcher, or refuse subclasses.

    def plain(self) -> Tensor:
        """Return an ordinary tensor with the same memory and history."""
        return self.view_as(self)

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        plain = self.plain()
        if self.is_leaf:
            plain = plain.detach().requires_grad_(self.requires_grad)
        return copy.deepcopy(plain, memo)  # That keeps `plain` alive, since `memo` has its id.

    def __dlpack__(self, **options: Any) -> object:
        return self.plain().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.plain().numpy(force=force)

    def tolist(self) -> list[object]:
        return self.plain().tolist()

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()

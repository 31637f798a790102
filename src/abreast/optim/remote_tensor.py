"""A `.grad`, or a tensor in an optimizer's state, whose values are on the replicas.

A few ops run where the values are. Any other use brings them home first, and from then on the
tensor is an ordinary one in all but its class.

    RemoteTensor ─▶ Slot ─▶ SpreadTensors       while the values are on the replicas
    RemoteTensor ─▶ Slot ─▶ an ordinary tensor  once the slot has been *filled*
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.optim.replicas import Replicas
from abreast.parameters.sums import LocalSums
from abreast.runtime.controller.exchange import RemoteHandle
from abreast.runtime.controller.without_storage import WithoutStorage, run_on_fetched
from abreast.runtime.turns import exclusive
from abreast.transport.packing import dense_strides

Operator = Callable[..., Any]
"""An overload of one of torch's operators, such as `torch.ops.aten.mul_.Tensor`."""

_aten = torch.ops.aten


class SpreadTensors:
    """Some tensors that lie on the replicas: home's part, and a handle to the workers' parts.

    The slot of a `RemoteTensor` may point into it. It is then that slot's *source*, and lives as
    long as the slot needs it.

    Args:
        own: Home's part.
        on_workers: Keeps the workers' parts in their `SUMS`.
    """

    def __init__(self, replicas: Replicas, own: LocalSums, on_workers: RemoteHandle) -> None:
        self.replicas = replicas
        self.own = own
        self.on_workers = on_workers
        self.indices: set[int] = set()
        """The indices at which it has ever had a slot. A gradient at any other index is zero."""
        self._slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()

    def adopt(self, slot: "Slot", index: int) -> None:
        """Become the source of a slot."""
        slot.source = self
        slot.index = index
        slot.whole = None
        self._slots[index] = slot
        self.indices.add(index)

    def take_over(self, other: "SpreadTensors") -> None:
        """Adopt all slots of another source."""
        self.indices |= other.indices
        for slot in other.slots():
            self.adopt(slot, slot.index)

    def slots(self) -> list["Slot"]:
        """List the slots whose values are still here."""
        return [slot for slot in self._slots.values() if slot.source is self]

    def reduce(self) -> None:
        """Sum the replicas' terms, if there are any. The slots then have another source or none."""

    def rescue(self) -> None:
        """Fill the slots whose values a restart of the workers would lose for good."""

    def copies(self, slots: Sequence["Slot"], device: torch.device | None) -> list[Tensor]:
        """Return the values of these slots as new tensors, on this device or else on their own."""
        raise NotImplementedError

    def run(
        self,
        op: Operator,
        slots: Sequence["Slot"],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Sequence[Tensor | None] | None:
        """Run an op whose first argument is these slots, or return None if it needs them whole.

        The result has an entry for each slot, which is None if the op works in place.
        """
        return None


class Slot:
    """Where the values of one tensor are.

    A `RemoteTensor` shares its slot with its *aliases*, which `detach()` and `.data` return.
    """

    def __init__(self, like: Tensor, *, is_gradient: bool) -> None:
        self.shape = like.shape
        self.strides = dense_strides(like, like.shape)
        self.dtype = like.dtype
        self.device = like.device
        self.source: SpreadTensors | None = None
        self.index = 0
        """The tensor's place in its source."""
        self.whole: Tensor | None = None
        """The values, once they have no source. After a rescue they wait on the CPU."""
        self.storage_users = 0
        """The count of references to the memory of `whole` when only this slot has any."""
        self._weight = weakref.ref(like) if is_gradient else None
        self._aliases: list[weakref.ref[RemoteTensor]] = []

    @property
    def is_on_home(self) -> bool:
        return self.whole is not None and self.whole.device == self.device

    def fill(self, whole: Tensor) -> None:
        """Take the values, and make them the weight's `.grad` if this slot still is that."""
        weight = self._weight() if self._weight else None
        if weight is not None and whole.device == self.device and slot_of(weight.grad) is self:
            whole = _set_gradient(weight, whole)
        self.whole = whole
        self.source = None
        self.storage_users = torch_private.storage_users(whole)
        if self._is_plain_gradient:
            self.separate_aliases()

    @property
    def _is_plain_gradient(self) -> bool:
        """Whether `whole` may be a `.grad`, whose `.data` the script can assign to unseen."""
        return self._weight is not None and self.is_on_home

    def new_alias(self) -> "RemoteTensor":
        """Make another tensor with the same values, without fetching them."""
        alias = RemoteTensor(self)
        self._aliases = [ref for ref in self._aliases if ref() is not None]
        self._aliases.append(weakref.ref(alias))
        if self._is_plain_gradient:
            self.separate_aliases()
        return alias

    def separate_aliases(self) -> None:
        """Give each alias a slot of its own, with the same memory as this filled one.

        An assignment to `.data` changes one tensor, and its aliases keep the old memory.
        """
        assert self.whole is not None
        for ref in self._aliases:
            if (alias := ref()) is not None:
                alias.slot = Slot(self.whole, is_gradient=False)
                alias.slot.fill(self.whole.detach())
        self._aliases = []

    def values(self) -> Tensor:
        """Return the values as an ordinary tensor on home."""
        bring_home([self])
        assert self.whole is not None
        return self.whole


def _set_gradient(weight: Tensor, values: Tensor) -> Tensor:
    """Give a weight's `.grad` these values, and return it."""
    if (values.shape, values.dtype, values.device) == (weight.shape, weight.dtype, weight.device):
        weight.grad = values
        return values
    # The script has replaced the weight's `.data`. Torch checks a new `.grad`, but not its `.data`.
    weight.grad = gradient = weight.new_zeros(()).expand(weight.shape).data
    gradient.data = values
    return gradient


def slot_of(tensor: object) -> Slot | None:
    """Return a tensor's slot, or None if it is not a `RemoteTensor`."""
    return tensor.slot if type(tensor) is RemoteTensor else None


def slots_in(tensors: Iterable[object]) -> list[Slot]:
    """List the slots of the `RemoteTensor`s among some values."""
    return [tensor.slot for tensor in tensors if type(tensor) is RemoteTensor]


def by_source(slots: Sequence[Slot]) -> dict[SpreadTensors, list[Slot]]:
    """Group the slots whose values are on the replicas."""
    groups: dict[SpreadTensors, list[Slot]] = {}
    for slot in dict.fromkeys(slots):
        if slot.source is not None:
            groups.setdefault(slot.source, []).append(slot)
    return groups


def reduce_all(slots: Sequence[Slot]) -> None:
    """Sum the terms of any of these slots that are `Partial`."""
    for source in by_source(slots):
        source.reduce()


def bring_home(slots: Sequence[Slot]) -> None:
    """Fill these slots with ordinary tensors on home."""
    if not all(slot.is_on_home for slot in slots):
        with exclusive():
            reduce_all(slots)
            _fetch_reduced(slots)


def _fetch_reduced(slots: Sequence[Slot]) -> None:
    """Fill these slots, of which none is `Partial` any more."""
    with torch.inference_mode(False), torch.no_grad():
        for source, members in by_source(slots).items():
            for slot, whole in zip(members, source.copies(members, None), strict=True):
                slot.fill(whole)
        for slot in slots:
            assert slot.whole is not None
            if slot.whole.device != slot.device:
                slot.fill(slot.whole.to(slot.device))


class RemoteTensor(WithoutStorage):
    """The tensor that the script holds for a `Slot`."""

    slot: Slot

    def __new__(cls, slot: Slot) -> "RemoteTensor":
        tensor = torch_private.tensor_without_data(cls, slot.shape, slot.strides, slot.dtype)
        tensor.slot = slot
        return tensor

    def fetched(self) -> Tensor:
        bring_home([self.slot])  # That may give an alias another slot.
        return self.slot.values()

    def detach(self) -> Tensor:
        return self.slot.new_alias()

    @property
    def data(self) -> Tensor:
        return self.slot.new_alias()

    @data.setter
    def data(self, values: Tensor) -> None:
        if slot_of(values) is self.slot:  # `x.data *= 2` assigns an alias of `x`.
            return
        if type(values) is RemoteTensor:
            values = values.fetched()
        bring_home([self.slot])
        self.slot.separate_aliases()
        self.fetched().data = values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.ops.prim.device.default:
            return args[0].slot.device
        if func is _aten.detach.default:
            with torch.inference_mode(False):
                return args[0].slot.new_alias()
        kwargs = kwargs or {}
        lists = (x if isinstance(x, list | tuple) else [x] for x in (*args, *kwargs.values()))
        remote = slots_in(itertools.chain.from_iterable(lists))
        if not all(slot.is_on_home for slot in remote):
            # Autograd and autocast are off down here, and a replay after a lost worker needs them.
            with torch.overrides.enable_reentrant_dispatch():
                reduce_all(remote)
                with exclusive():
                    result = _run_on_replicas(func, args, kwargs, remote)
                    if result is not NotImplemented:
                        return result
                    _fetch_reduced(remote)
        return run_on_fetched(RemoteTensor, func, args, kwargs)


def _run_on_replicas(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, object], remote: Sequence[Slot]
) -> object:
    """Run an op on one tensor, or on each of a list, where the values are.

    Returns `NotImplemented` if the op needs them on home.

    Args:
        remote: The slots of all `RemoteTensor`s among the arguments.
    """
    is_foreach = bool(args) and isinstance(args[0], list)
    tensors = args[0] if is_foreach else args[:1]
    slots = [*map(slot_of, tensors)]
    groups = by_source(remote)
    are_distinct = len({*remote}) == len(remote)
    are_all_in_first_argument = len(remote) == len(slots) - slots.count(None)
    if not (groups and are_distinct and are_all_in_first_argument):
        return NotImplemented
    results: dict[Slot | None, Tensor | None] = {}
    for source, members in groups.items():
        found = source.run(op, members, args[1:], kwargs)
        if found is None:  # That depends on the op alone, so no other source has run it.
            return NotImplemented
        results.update(zip(members, found, strict=True))
    if not is_foreach:
        result = results[slots[0]]
        return tensors[0] if result is None else result
    # The list may also have tensors that are on home.
    rest = [x for x, slot in zip(tensors, slots, strict=True) if slot not in results]
    of_rest = run_on_fetched(RemoteTensor, op, (rest, *args[1:]), kwargs) if rest else []
    is_in_place = all(result is None for result in results.values())
    if is_in_place:
        return None
    remaining = iter(of_rest)
    return [results[slot] if slot in results else next(remaining) for slot in slots]

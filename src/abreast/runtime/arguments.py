"""A call's arguments: whether workers can be given them, and each replica's copy."""

import io
import pickle
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import Refusal
from abreast.mirror.origins import is_importable
from abreast.sharding.placement import ATTRIBUTE

Given = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's `args` and `kwargs`."""
_UNCHANGING = frozenset((Tensor, *tree.ATOMS))


class Label(NamedTuple):
    """What an argument's tensor carries beside its values."""

    cls: type[Tensor]
    attributes: dict[str, Any]
    requires_grad: bool
    weight: int | None = None
    """If it is one of the model's parameters: its position among the model's tensors."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Label":
        kind = type(tensor) if torch_private.only_labels(type(tensor)) else Tensor
        attributes = {} if kind is not type(tensor) else dict(vars(tensor))
        attributes.pop(ATTRIBUTE, None)
        return cls(kind, attributes, tensor.requires_grad)

    def put_on(self, values: Tensor) -> Tensor:
        """A new leaf with the memory and the version counter of `values`."""
        if self.cls is Tensor:
            leaf = values.detach().requires_grad_() if self.requires_grad else values.detach()
        else:
            leaf = torch_private.leaf_of(self.cls, values, self.requires_grad)
        vars(leaf).update(self.attributes)
        return leaf


class Arguments:
    """The controller's record of them. Making it raises `Refusal` if they cannot be shared."""

    def __init__(
        self, given: Given, stays_on_host: Callable[[Sequence[Tensor]], list[bool]]
    ) -> None:
        try:
            self.given, self.flat = given, tree.flatten(given)
        except tree.TooDeep as error:
            raise Refusal(f"in its arguments, {error}") from None
        self.tensors = self.flat.tensors
        self.on_host = stays_on_host(self.tensors)
        """For each: whether it is on the CPU on purpose, although home is an accelerator."""
        self.labels = [*map(Label.of, self.tensors)]
        for tensor, label in zip(self.tensors, self.labels, strict=True):
            if not _is_transferable(tensor) or (
                label.attributes and not _is_inert(label.attributes)
            ):
                raise Refusal(
                    f"an argument is a {type(tensor).__name__} that is not a plain tensor"
                )
        for other in self.flat.others:
            if not is_the_same_everywhere(other):
                what = type(other).__name__
                raise Refusal(f"an argument is a {what}, whose effects a worker cannot share")

    def code(self) -> Iterator[types.FunctionType | type]:
        """The functions and classes among them, whose code a forward may run."""
        yield from (
            other for other in self.flat.others if isinstance(other, types.FunctionType | type)
        )
        yield from {*map(type, self.flat.containers.values())} - {tuple, list, dict}

    def find_weights(self, of_model: Sequence[Tensor]) -> None:
        """Notes which arguments are parameters of the model, as `is` shows on one device."""
        for at, tensor in enumerate(self.tensors):
            if isinstance(tensor, nn.Parameter):
                position = next((n for n, x in enumerate(of_model) if x is tensor), None)
                self.labels[at] = self.labels[at]._replace(weight=position)

    def with_tensors(
        self, tensors: Sequence[Tensor], of_model: Sequence[Tensor]
    ) -> tuple[Given, dict[int, object]]:
        """A copy for one attempt, and the originals of its containers by the copies' ids.

        Args:
            of_model: What the attempt uses for each of the model's tensors.
        """
        tensors = _with_weights(self.labels, tensors, of_model)
        done: dict[int, Any] = dict(zip(map(id, self.tensors), tensors, strict=True))
        try:
            copy = tree.replace(self.given, _copy_array, copy=True, done=done)
        except tree.TooDeep as error:
            raise Refusal(f"in its arguments, {error}") from None
        originals = (*self.flat.containers.values(), *self.flat.others)
        return copy, {id(done[id(original)]): original for original in originals}

    def pickled(self) -> bytes:
        """All but the tensors' values."""
        try:
            rest = pickled_around(self.given, self.tensors)
            # Cloudpickle is slower, and only a user's class or attribute can need it.
            are_plain = all(each.cls is Tensor and not each.attributes for each in self.labels)
            return (pickle if are_plain else cloudpickle).dumps((self.labels, rest))
        except Exception as error:
            raise Refusal(f"its arguments cannot be pickled for the workers ({error})") from None


def unpickle(
    data: bytes, values: Sequence[Tensor], of_model: Sequence[Tensor]
) -> tuple[Given, list[Tensor]]:
    """On a worker: the arguments around these values, and their tensors."""
    labels, rest = pickle.loads(data)
    tensors = [label.put_on(each) for label, each in zip(labels, values, strict=True)]
    return unpickled_around(rest, _with_weights(labels, tensors, of_model)), tensors


def _with_weights(
    labels: Sequence[Label], tensors: Sequence[Tensor], of_model: Sequence[Tensor]
) -> list[Tensor]:
    pairs = zip(labels, tensors, strict=True)
    return [x if label.weight is None else of_model[label.weight] for label, x in pairs]


def fingerprint(given: Given) -> object:
    """Changes if a forward stores something in its arguments, or edits an array among them."""
    values = *given[0], *given[1].values()
    if _UNCHANGING.issuperset(map(type, values)):
        return [_own_attributes(x) for x in values if type(x) is Tensor]
    flat = tree.flatten(given)
    arrays = [zlib.crc32(x.tobytes()) for x in flat.others if isinstance(x, np.ndarray)]
    outline = [item if item == item else "nan" for item in flat.outline]
    labels = [*map(_own_attributes, flat.tensors)]
    return outline, [*map(id, flat.tensors)], labels, arrays


def _own_attributes(tensor: Tensor) -> str:
    if vars(tensor).keys() <= {ATTRIBUTE}:
        return ""
    own = torch_private.own_attributes(vars(tensor))
    return "".join(repr(pair) for pair in own.items() if pair[0] != ATTRIBUTE)


def pickled_around(value: object, known: Sequence[object]) -> bytes:
    """Pickles a value, but names the `known` objects in it by their positions."""
    _Pickler(file := io.BytesIO(), known).dump(value)
    return file.getvalue()


def unpickled_around(data: bytes, known: Sequence[object]) -> Any:
    return _Unpickler(data, known).load()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Sequence[object]) -> None:
        super().__init__(file)
        self._positions = {id(each): at for at, each in enumerate(known)}

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, position: int) -> object:
        return self._known[position]


def _copy_array(leaf: object) -> object:
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def _is_transferable(tensor: Tensor) -> bool:
    plain = torch_private.is_plain(tensor) or hasattr(type(tensor), "fetched")  # Our own outputs.
    return plain and tensor.layout in (torch.strided, torch.sparse_coo)


def _is_inert(value: object) -> bool:
    flat = tree.flatten(value)
    return not flat.tensors and all(map(is_the_same_everywhere, flat.others))


def is_the_same_everywhere(value: object) -> bool:
    """For what cannot be taken apart: whether a copy is as good, and can hide no tensor."""
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, set | frozenset):
        return all(isinstance(item, tree.ATOMS) for item in value)
    return not isinstance(value, nn.Module) and (
        isinstance(value, slice | type) or is_importable(value)
    )


def memory_of(tensor: Tensor) -> Tensor:
    """Return a plain tensor with the same memory and version counter, and no history."""
    if type(tensor) is Tensor:
        return tensor.detach()
    with torch.no_grad():
        return torch_private.leaf_of(Tensor, tensor.view_as(tensor), False)

"""A call's arguments: whether workers can be given them, and each replica's copy."""

import functools
import io
import marshal
import pickle
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import Refusal
from abreast.mirror.origins import is_importable
from abreast.runtime.function_arguments import captured_tensors
from abreast.runtime.sealed_arguments import SealedArguments
from abreast.sharding.placement import ATTRIBUTE, keep_placements_apart

Given = tuple[tuple[object, ...], dict[str, object]]
"""A call's `args` and `kwargs`."""
States = dict[int, dict[str, object]]
"""By position: the attributes of each tensor whose class overrides `__torch_function__`. The
containers and tensors in those are treated like any others among the arguments."""
_NOT_CONTAINERS = frozenset((Tensor, *tree.ATOMS))
_WITHOUT_SHARING = 2
"""The last version of `marshal` that writes equal values as equal bytes."""


class TensorMeta(NamedTuple):
    """What an argument's tensor carries beside its values."""

    cls: type[Tensor]
    attributes: dict[str, object]
    requires_grad: bool
    weight: int | None = None
    """If the tensor is one of the model's parameters: its position among the weights."""

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        kind = type(tensor) if torch_private.leaves_ops_to_torch(type(tensor)) else Tensor
        if kind is not type(tensor) and torch_private.overrides_torch_function(type(tensor)):
            return cls(type(tensor), {}, tensor.requires_grad)  # See `Arguments.states`.
        attributes = {} if kind is not type(tensor) else dict(vars(tensor))
        attributes.pop(ATTRIBUTE, None)
        return cls(kind, attributes, tensor.requires_grad)

    def make_leaf(self, values: Tensor) -> Tensor:
        """Make a leaf with this metadata, and the memory and the version counter of `values`."""
        if self.cls is Tensor:
            leaf = values.detach().requires_grad_() if self.requires_grad else values.detach()
        else:
            keep_placements_apart(self.cls)
            leaf = torch_private.leaf_of(self.cls, values, self.requires_grad)
        vars(leaf).update(self.attributes)
        return leaf


class Arguments:
    """The controller's record of a call's arguments. Raises `Refusal` if they cannot be sent.

    Args:
        stays_on_cpu: Says for each tensor whether the replicas have to get it on the CPU.
    """

    def __init__(
        self, given: Given, stays_on_cpu: Callable[[Sequence[Tensor]], list[bool]]
    ) -> None:
        try:
            self.given, self.flat = given, tree.flatten(given)
        except tree.TooDeep as error:
            raise Refusal(f"in its arguments, {error}") from None
        self.tensors = self.flat.tensors
        self._functions: dict[int, bytes] = {}
        """By id: the self-contained functions, each pickled around `tensors`."""
        if types.FunctionType in map(type, self.flat.others):
            self._note_functions()
        self.on_cpu = stays_on_cpu(self.tensors)
        """For each tensor: whether it is on the CPU on purpose, although home is an accelerator."""
        self.metas = [*map(TensorMeta.of, self.tensors)]
        self.states: States = {}
        self.metadata: set[int] = set()
        """The positions of the tensors that are in `states`, such as a `MetaTensor`'s `.affine`."""
        for i, (tensor, meta) in enumerate(zip(self.tensors, self.metas, strict=True)):
            if meta.cls is not Tensor and torch_private.overrides_torch_function(meta.cls):
                self._note_state(i)
            has_odd_attributes = meta.attributes and not _can_be_copied(meta.attributes)
            if has_odd_attributes or not _is_transferable(tensor):
                raise Refusal(
                    f"an argument is a {type(tensor).__name__} that is not a plain tensor"
                )
        opaque = [*filterfalse(is_the_same_everywhere, self.flat.others)]
        if self._functions:
            opaque = [each for each in opaque if id(each) not in self._functions]
        self.sealed = SealedArguments(opaque) if opaque else None

    def _note_functions(self) -> None:
        tensors, functions = {id(x): x for x in self.tensors}, []
        for other in self.flat.others:
            if (captured := captured_tensors(other)) is not None:
                functions.append(other)
                tensors.update((id(x), x) for x in captured)
        self.tensors = [*tensors.values()]
        try:
            self._functions = {id(each): pickled_around(each, self.tensors) for each in functions}
        except Exception as error:
            raise Refusal(f"its arguments cannot be pickled for the workers ({error})") from None

    def functions_with(self, tensors: Sequence[Tensor]) -> dict[int, object]:
        """Copy the self-contained functions as they were at the call, around other tensors."""
        return {key: unpickled_around(data, tensors) for key, data in self._functions.items()}

    def _note_state(self, i: int) -> None:
        self.states[i] = tree.attributes_of_tensor(self.tensors[i])
        held = {*map(id, tree.tensors_held_by(self.tensors[i]))}
        for position, tensor in enumerate(self.tensors):
            if id(tensor) in held:  # Moving a tensor to a device leaves its attributes behind.
                self.metadata.add(position)
                self.on_cpu[position] = tensor.is_cpu

    def code(self) -> Iterator[types.FunctionType | type]:
        """Yield the functions and classes among the arguments, whose code a forward may run."""
        for other in self.flat.others:
            if isinstance(other, types.FunctionType | type) and id(other) not in self._functions:
                yield other
        yield from {*map(type, self.flat.containers.values())} - {tuple, list, dict}
        yield from {*map(type, map(self.tensors.__getitem__, self.states))}

    def find_weights(self, weights: Sequence[Tensor]) -> None:
        """Mark the arguments that are the model's parameters, so that `is` holds on a replica."""
        for i, tensor in enumerate(self.tensors):
            if isinstance(tensor, nn.Parameter):
                position = next((n for n, x in enumerate(weights) if x is tensor), None)
                self.metas[i] = self.metas[i]._replace(weight=position)
                if position is not None:  # The snapshot has its attributes.
                    self.states.pop(i, None)

    def with_tensors(
        self, tensors: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> tuple[Given, dict[int, object]]:
        """Copy the arguments for one attempt on home, with `tensors` in place of the script's.

        Also returns the script's containers and other objects, by the ids of their copies.

        Args:
            weights: What the attempt uses for each weight.
        """
        tensors = _with_weights(self.metas, tensors, weights)
        done: dict[int, object] = dict(zip(map(id, self.tensors), tensors, strict=True))
        if self._functions:
            done |= self.functions_with(tensors)
        if self.sealed:
            done |= self.sealed.copies()
        try:
            copy = tree.replace(self.given, _copy_if_mutable, copy=True, done=done)
            if self.states:
                give_states(
                    tensors, tree.replace(self.states, _copy_if_mutable, copy=True, done=done)
                )
        except tree.TooDeep as error:
            raise Refusal(f"in its arguments, {error}") from None
        originals = (*self.flat.containers.values(), *self.flat.others)
        return copy, {id(done.get(id(original), original)): original for original in originals}

    def pickled(self) -> bytes:
        """Pickle the arguments for the workers, without the tensors' values."""
        try:
            rest = pickled_around((self.given, self.states), self.tensors)
            # Cloudpickle is slower, and only a user's class or attribute can need it.
            are_plain = all(each.cls is Tensor and not each.attributes for each in self.metas)
            return (pickle if are_plain else cloudpickle).dumps((self.metas, rest))
        except Exception as error:
            raise Refusal(f"its arguments cannot be pickled for the workers ({error})") from None


def unpickle(
    data: bytes, values: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Given, list[Tensor]]:
    """Rebuild the arguments on a worker, around these values. Also returns their tensors."""
    metas, rest = pickle.loads(data)
    tensors = [meta.make_leaf(each) for meta, each in zip(metas, values, strict=True)]
    given, states = unpickled_around(rest, _with_weights(metas, tensors, weights))
    if states:
        give_states(tensors, states)
    return given, tensors


def give_states(tensors: Sequence[Tensor] | Mapping[int, Tensor], states: States) -> None:
    """Set the attributes of some tensors, without running any code of their classes."""
    for i, attributes in states.items():
        slots = tree.slot_names(type(tensors[i]))
        for name, value in attributes.items():
            if name in slots:
                object.__setattr__(tensors[i], name, value)
            else:
                vars(tensors[i])[name] = value


def _with_weights(
    metas: Sequence[TensorMeta], tensors: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """Replace each tensor that is labelled as a weight with this replica's form of that weight."""
    pairs = zip(metas, tensors, strict=True)
    return [x if meta.weight is None else weights[meta.weight] for meta, x in pairs]


def has_containers(given: Given) -> bool:
    """Whether any argument may be something other than a plain tensor or an immutable value."""
    args, kwargs = given
    return not _NOT_CONTAINERS.issuperset(map(type, (*args, *kwargs.values())))


def describe_contents(given: Given) -> object:
    """Return a value that changes if a pass stores something in its arguments or edits an array."""
    if not has_containers(given):
        values = *given[0], *given[1].values()
        return [_describe_attributes(x) for x in values if type(x) is Tensor]
    flat = tree.flatten(given)
    arrays = [zlib.crc32(x.tobytes()) for x in flat.others if isinstance(x, np.ndarray)]
    # NaN is unequal to itself, so it would look like a change.
    outline = [item if item == item else "nan" for item in flat.outline]
    attributes = [*map(_describe_attributes, flat.tensors)]
    return outline, [*map(id, flat.tensors)], attributes, arrays


def _describe_attributes(tensor: Tensor) -> str:
    """Describe the attributes that the script or the model has set on a tensor."""
    if vars(tensor).keys() <= {ATTRIBUTE} or torch_private.overrides_torch_function(type(tensor)):
        return ""  # `tree.flatten` lists the attributes of such a class.
    own = torch_private.own_attributes(vars(tensor))
    return "".join(repr(pair) for pair in own.items() if pair[0] != ATTRIBUTE)


def pickled_around(value: object, known: Sequence[object]) -> bytes:
    """Pickle a value, with each of the `known` objects in it replaced by its position."""
    _PositionPickler(file := io.BytesIO(), known).dump(value)
    return file.getvalue()


def unpickled_around(data: bytes, known: Sequence[object]) -> Any:
    """Undo `pickled_around`, with this process's counterparts of the `known` objects."""
    return _PositionUnpickler(data, known).load()


class _PositionPickler(cloudpickle.Pickler):
    """Writes a position in place of each known object."""

    def __init__(self, file: io.BytesIO, known: Sequence[object]) -> None:
        super().__init__(file)
        self._positions = {id(each): i for i, each in enumerate(known)}

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))

    def reducer_override(self, value: object) -> Any:
        if type(value) is types.CodeType:
            return _code_from, (marshal.dumps(value, _WITHOUT_SHARING),)
        return super().reducer_override(value)


@functools.lru_cache(maxsize=256)
def _code_from(data: bytes) -> object:
    """Load a function's code once. Dynamo would compile again for each new copy."""
    return marshal.loads(data)


class _PositionUnpickler(pickle.Unpickler):
    """Reads each position as the known object that is there."""

    def __init__(self, data: bytes, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._known = known

    def persistent_load(self, position: int) -> object:
        return self._known[position]


def _copy_if_mutable(leaf: object) -> object:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.copy() if isinstance(leaf, set) else leaf


def _is_transferable(tensor: Tensor) -> bool:
    """Whether a tensor's class and layout let its values be sent as bytes."""
    # A class with `fetched` is `Deferred`, the output of another split call.
    plain = torch_private.is_plain(tensor) or hasattr(type(tensor), "fetched")
    if not plain:
        return torch_private.has_dense_memory(tensor)
    return tensor.layout in (torch.strided, torch.sparse_coo)


def _can_be_copied(value: object) -> bool:
    """Whether a value holds no tensor, and nothing else that a worker cannot have a copy of."""
    flat = tree.flatten(value)
    return not flat.tensors and all(map(is_the_same_everywhere, flat.others))


def is_the_same_everywhere(value: object) -> bool:
    """Whether a copy of an opaque object is as good as the object, and can hide no tensor."""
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
    if torch_private.overrides_torch_function(type(tensor)):
        return torch_private.leaf_of(Tensor, tensor, False)
    with torch.no_grad():
        return torch_private.leaf_of(Tensor, tensor.view_as(tensor), False)

"""Takes any container apart and builds it again with the same type.

Torch's pytree decides for the classes it knows. Every other class written in plain Python is taken
apart by its items and attributes, which covers dataclasses, distributions and caches.
"""

import collections
import enum
import pathlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private

MAX_DEPTH = 64
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath),
)
"""Values that cannot change and mean the same in every process."""
_BASES: tuple[type, ...] = (
    collections.OrderedDict,
    dict,
    list,
    tuple,
    types.SimpleNamespace,
    object,
)


class TooDeep(ValueError):
    pass


class Kind(NamedTuple):
    """How to build one container from its children."""

    cls: type
    context: Any = None

    @property
    def key(self) -> tuple[str, str]:
        """Equal in every process, even for a class that each has its own copy of."""
        return self.cls.__name__, "" if self.context is None else repr(self.context)


class Node(NamedTuple):
    kind: Any
    children: tuple[Any, ...]

    @property
    def is_sequence(self) -> bool:
        """Whether its length may vary, as for a list with one item per sample."""
        return self.key in (("list", ""), ("tuple", ""))

    @property
    def key(self) -> tuple[str, str]:
        return self.kind.key if isinstance(self.kind, Kind) else self.kind


class Slot(NamedTuple):
    """Stands in a tree for a tensor that travels separately."""

    position: int


class _Fields(NamedTuple):
    keys: tuple[Any, ...] | None
    attributes: tuple[str, ...]


_bases: weakref.WeakKeyDictionary[type, type | None] = weakref.WeakKeyDictionary()


def plain_base(cls: type) -> type | None:
    """The builtin that holds an instance's data, if items and attributes are all there is to it."""
    if cls not in _bases:
        _bases[cls] = _find_base(cls)
    return _bases[cls]


def _find_base(cls: type) -> type | None:
    if cls is object or issubclass(cls, enum.Enum | type):
        return None
    for ancestor in cls.__mro__:
        if ancestor in _BASES:
            return ancestor
        own = vars(ancestor)
        native = isinstance(own.get("__new__"), types.BuiltinFunctionType)
        heap_type = ancestor.__flags__ & (1 << 9) and not ancestor.__flags__ & (1 << 8)
        pickles_itself = "__reduce__" in own or "__reduce_ex__" in own
        if native or not heap_type or (pickles_itself and not issubclass(cls, nn.Module)):
            return None
    return None


def slot_names(cls: type) -> list[str]:
    members = (item for ancestor in cls.__mro__[:-1] for item in vars(ancestor).items())
    slots = (name for name, value in members if isinstance(value, types.MemberDescriptorType))
    return [name for name in slots if not name.startswith("__")]


def take_apart(value: Any) -> tuple[Kind, list[Any]] | None:
    cls = type(value)
    if cls is tuple or cls is list or cls is torch.Size:
        return Kind(cls), list(value)
    if isinstance(value, (Tensor, *ATOMS, nn.Module)):
        return None
    if known := torch_private.pytree_node(cls):
        children, context = known.flatten_fn(value)
        return Kind(cls, context), list(children)
    return fields_of(value) if plain_base(cls) else None


def fields_of(value: Any) -> tuple[Kind, list[Any]]:
    """An instance of a plain class, as its items and attributes. None of its own code runs."""
    base: Any = plain_base(type(value))
    attributes = dict(getattr(value, "__dict__", {}))
    attributes.update((n, getattr(value, n)) for n in slot_names(type(value)) if hasattr(value, n))
    keys, items = None, []
    if issubclass(base, dict):
        keys, items = tuple(base.keys(value)), list(base.values(value))
    elif base in (list, tuple):
        items = list(base.__iter__(value))
    return Kind(type(value), _Fields(keys, tuple(attributes))), [*items, *attributes.values()]


def put_together(kind: Kind, children: list[Any]) -> Any:
    cls, context = kind
    if isinstance(context, _Fields):
        base: Any = plain_base(cls)
        items = children[: len(children) - len(context.attributes)]
        value = tuple.__new__(cls, items) if base is tuple else base.__new__(cls)
        fill(value, (context, children))
        return value
    if cls is torch.Size:
        return torch.Size(children)
    return torch_private.pytree_node(cls).unflatten_fn(children, context)


def fill(value: Any, contents: tuple[_Fields, list[Any]]) -> None:
    (keys, attributes), children = contents
    base: Any = plain_base(type(value))
    count = len(children) - len(attributes)
    if keys is not None:
        for key, item in zip(keys, children, strict=False):
            base.__setitem__(value, key, item)
    elif base is list:
        list.extend(value, children[:count])
    slots = slot_names(type(value))
    for name, item in zip(attributes, children[count:], strict=True):
        if name in slots:
            object.__setattr__(value, name, item)
        else:
            vars(value)[name] = item


def parse(value: Any, _around: tuple[int, ...] = ()) -> Any:
    """A tree of `Node`s whose leaves are the value's own tensors and other objects."""
    parts = None if type(value) is Tensor else take_apart(value)
    if parts is None:
        return value
    if id(value) in _around:
        raise TooDeep(f"a {type(value).__name__} contains itself")
    if len(_around) > MAX_DEPTH:
        raise TooDeep(f"containers are nested more than {MAX_DEPTH} deep")
    around = (*_around, id(value))
    return Node(parts[0], tuple([parse(child, around) for child in parts[1]]))


def build(tree: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    if type(tree) is not Node:
        return leaf(tree)
    return put_together(tree.kind, [build(child, leaf) for child in tree.children])


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) is Node:
        for child in tree.children:
            yield from leaves(child)
    else:
        yield tree


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    if type(tree) is not Node:
        return function(tree)
    return Node(tree.kind, tuple([map_leaves(child, function) for child in tree.children]))


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    """Each tensor is mapped once: `attention(x, x, x)` still gets one tensor three times."""
    done: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = function(leaf)
        return done[id(leaf)]

    return map_leaves(tree, once)


class Extracted(NamedTuple):
    """A tree with `Slot`s for its tensors, and those tensors."""

    skeleton: Any
    tensors: list[Tensor]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Extracted":
        return Extracted(self.skeleton, [*map(function, self.tensors)])


def extract(tree: Any) -> Extracted:
    found: list[Tensor] = []

    def slot(tensor: Tensor) -> Slot:
        found.append(tensor)
        return Slot(len(found) - 1)

    return Extracted(map_tensors(tree, slot), found)


def insert(skeleton: Any, found: list[Any]) -> Any:
    """The value that `extract` took these tensors from."""
    return build(skeleton, lambda leaf: found[leaf.position] if type(leaf) is Slot else leaf)


def identical(one: Any, other: Any) -> bool:
    if type(one) is not Node or type(other) is not Node:
        return one is other or (type(one) is type(other) is Slot and one == other)
    same_shape = one.key == other.key and len(one.children) == len(other.children)
    return same_shape and all(map(identical, one.children, other.children))

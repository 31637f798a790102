"""Finds and replaces the tensors in any container, and keeps the container's type.

A class written in plain Python is taken apart by its items and attributes, which covers
dataclasses, distributions and caches. For any other, torch's pytree decides. A tensor whose class
overrides `__torch_function__` keeps its state in attributes, so `flatten` looks into those too.
"""

import collections
import contextlib
import enum
import pathlib
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from operator import is_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private

T = TypeVar("T")

MAX_DEPTH = 64
ATOMS = (
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, pathlib.PurePath),
)
"""Values that cannot change and mean the same in every process."""
ATOM_TYPES = frozenset(ATOMS)
_BASES: tuple[type, ...] = (
    *(collections.OrderedDict, dict, list, tuple),
    *(types.SimpleNamespace, object),
)
"""The builtins whose subclasses can be taken apart and rebuilt without running their code."""
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
"""Bits of `type.__flags__`. A class written in Python is a mutable heap type."""


class TooDeep(ValueError):
    """A container is nested too deeply, or has to be rebuilt although it contains itself."""


class Fields(NamedTuple):
    """The names of a plain object's children: its items come first, then its attributes."""

    keys: tuple[Hashable, ...] | None
    """The keys of its items, or None if it is not a dict."""
    attributes: tuple[str, ...]


class _Again(NamedTuple):
    """Marks an object in an outline that has been met before. `number` says which one it is."""

    number: int


class Flat(NamedTuple):
    """What is inside a value."""

    outline: list[Any]
    """The structure, as in a pytree's `TreeSpec`: types, keys and atoms. Two values with equal
    outlines differ only in the other fields."""
    tensors: list[Tensor]
    """Each tensor once, in the order in which they were met."""
    others: list[object]
    """What is neither an atom nor a tensor, and cannot be taken apart."""
    containers: dict[int, object]
    """All that was taken apart, by id."""

    def has_repeats(self) -> bool:
        """Whether any object is held in more than one place."""
        return _Again in map(type, self.outline)


def flatten(value: object, closed: Collection[int] = (), *, repeats: bool = False) -> Flat:
    """Look through a value, but not into modules or the containers whose ids are `closed`.

    With `repeats`, what is held in several places is listed for each of them.
    """
    flat = Flat([], [], [], {})
    _flatten((value,), flat, _Forgetful() if repeats else {}, closed, 0)
    return flat


def flatten_each(values: Iterable[object], closed: Collection[int] = ()) -> Flat:
    """Flatten several values, as if there were no container around them."""
    flat = Flat([], [], [], {})
    _flatten(values, flat, {}, closed, 0)
    return flat


class _Forgetful(dict[int, int]):
    """A table of seen objects that never finds one, so that repeats are listed again."""

    def __contains__(self, key: object) -> bool:
        return False


def _flatten(
    values: Iterable[Any], flat: Flat, seen: dict[int, int], closed: Collection[int], depth: int
) -> None:
    if depth > MAX_DEPTH:
        raise TooDeep(f"containers are nested more than {MAX_DEPTH} deep")
    add = flat.outline.append  # This loop runs for every call's arguments, so lookups are saved.
    for value in values:
        kind = type(value)
        if kind in ATOM_TYPES:
            add(value)
        elif (key := id(value)) in seen:
            add(_Again(seen[key]))
        else:
            seen[key] = len(seen)
            add(kind)
            if kind is Tensor:
                flat.tensors.append(value)
            elif kind not in _forms and isinstance(value, Tensor):
                flat.tensors.append(value)
                if key not in closed and torch_private.overrides_torch_function(kind):
                    add(tuple(attributes := attributes_of_tensor(value)))
                    _flatten(attributes.values(), flat, seen, closed, depth + 1)
            elif key not in closed and (parts := _take_apart(value)):
                flat.containers[key] = value
                # A pytree's context comes in a list and may not be hashable, so its text is used.
                add(parts[0] if type(parts[0]) is not list else repr(parts[0]))
                _flatten(parts[1], flat, seen, closed, depth + 1)
            elif isinstance(value, (*ATOMS, enum.Enum)):
                add(value)
            else:
                flat.others.append(value)


def attributes_of_tensor(tensor: Tensor) -> dict[str, object]:
    """Return the attributes and slots of a tensor, without those that abreast or Dynamo has set."""
    slots = {n: getattr(tensor, n) for n in slot_names(type(tensor)) if hasattr(tensor, n)}
    own = torch_private.own_attributes(vars(tensor))
    return {name: value for name, value in own.items() if not name.startswith("_abreast")} | slots


def tensors_held_by(tensor: Tensor) -> list[Tensor]:
    """List the tensors that can be reached through a tensor's attributes, and through theirs."""
    flat = Flat([], [tensor], [], {})
    seen = {id(tensor): 0}
    for each in flat.tensors:  # The list grows meanwhile.
        with contextlib.suppress(TooDeep):
            _flatten(attributes_of_tensor(each).values(), flat, seen, (), 0)
    return flat.tensors[1:]


class Contents:
    """Remembers what each container of a flattened value holds, to find changes later."""

    def __init__(self, flat: Flat) -> None:
        self._containers = [*flat.containers.values()]
        self._before = [*map(_children, self._containers)]

    def changed(self) -> list[int]:
        """List the positions, in `Flat.containers`, of the containers that have changed."""
        pairs = enumerate(zip(self._before, map(_children, self._containers), strict=True))
        return [
            i for i, (was, now) in pairs if was[0] != now[0] or not all(map(is_, was[1], now[1]))
        ]


def table_of(container: object) -> object:
    """Return the one builtin in which a container keeps its children, or None if it has none."""
    if type(container) in (dict, list, tuple, torch.Size):
        return container
    return vars(container) if _forms.get(type(container)) == "attributes" else None


def children_of(container: object) -> list[Any]:
    """List what a container holds directly. The list is empty for any other object."""
    return _children(container)[1]


def _children(container: object) -> tuple[object, list[object]]:
    context, children = _take_apart(container) or (None, ())
    return context, [*children]


def replace(
    value: T,
    change: Callable[[Any], object],
    *,
    copy: bool = False,
    closed: Collection[int] = (),
    done: dict[int, Any] | None = None,
) -> T:
    """Return the value with `change` applied, once, to each tensor and each of `Flat.others`.

    Containers are built anew only if something in them changed, or if `copy` is set. `done` gives,
    by id, what has been replaced already, and is filled with the rest.
    """
    return _replace(value, change, copy, closed, {} if done is None else done)


def _replace(
    value: object,
    change: Callable[[object], object],
    copy: bool,
    closed: Collection[int],
    done: dict[int, object],
) -> Any:
    if type(value) in ATOM_TYPES:
        return value
    key = id(value)
    if key in done:
        if done[key] is done:
            raise TooDeep(f"a {type(value).__name__} contains itself")
        return done[key]
    parts = None if isinstance(value, Tensor) or key in closed else _take_apart(value)
    if parts is None:
        done[key] = change(value)
        return done[key]
    done[key] = done  # Marks a container that is being built.
    children = [*parts[1]]
    new = [_replace(child, change, copy, closed, done) for child in children]
    unchanged = not copy and all(map(is_, new, children))
    done[key] = value if unchanged else _put_together(type(value), parts[0], new)
    return done[key]


def _take_apart(value: Any) -> tuple[object, Iterable[object]] | None:
    """Return a container's context and its children, or None if it is no container.

    The *context* is what `_put_together` needs to build the container again. Its type tells the
    form: an int is a sequence's length, a tuple has a dict's keys or an object's attribute names,
    `Fields` describes any other plain object, and a list wraps a pytree's context.
    """
    cls = type(value)
    if cls is tuple or cls is list or cls is torch.Size:
        return len(value), value
    if cls is dict:
        return tuple(value), value.values()
    if cls not in _forms:
        _forms[cls] = _form_of(cls)
    form = _forms[cls]
    if form == "attributes":
        attributes = vars(value)
        return tuple(attributes), attributes.values()
    if form == "fields":
        return fields_of(value)
    if form == "pytree":
        children, context = torch_private.pytree_node(cls).flatten_fn(value)
        return [context], children
    return None


_forms: dict[type, str | None] = {}
"""Caches `_form_of`."""


def _form_of(cls: type) -> str | None:
    """Choose how to take a class's instances apart. Returns None if they are no containers.

    The form is "attributes" if an instance is only its `__dict__`, "fields" if it may also have
    items or slots, and "pytree" if only torch's registry knows how.
    """
    if len(_forms) > 1000:  # Classes that are made on the fly must not pile up.
        _forms.clear()
    if issubclass(cls, nn.Module):
        return None
    if (base := plain_base(cls)) is not None:
        only_attributes = base is object and cls.__dictoffset__ and not slot_names(cls)
        return "attributes" if only_attributes else "fields"
    return "pytree" if torch_private.pytree_node(cls) else None


def _put_together(cls: Any, context: Any, children: list[object]) -> object:
    """Build a container from the context that `_take_apart` gave, and from new children."""
    if type(context) is int:
        return cls(children)
    if type(context) is list:
        return torch_private.pytree_node(cls).unflatten_fn(children, context[0])
    if cls is dict:
        return dict(zip(context, children, strict=True))
    if type(context) is tuple:
        value = object.__new__(cls)
        vars(value).update(zip(context, children, strict=True))
        return value
    base: Any = plain_base(cls)
    items = children[: len(children) - len(context.attributes)]
    value = tuple.__new__(cls, items) if base is tuple else base.__new__(cls)
    fill(value, (context, children))
    return value


_bases: weakref.WeakKeyDictionary[type, type | None] = weakref.WeakKeyDictionary()


def plain_base(cls: type) -> type | None:
    """Return the builtin that holds an instance's data, or None if the class is not plain.

    A class is *plain* if items and attributes are all there is to its instances.
    """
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
        is_python = ancestor.__flags__ & _HEAP_TYPE and not ancestor.__flags__ & _IMMUTABLE_TYPE
        pickles_itself = "__reduce__" in own or "__reduce_ex__" in own
        if native or not is_python or (pickles_itself and not issubclass(cls, nn.Module)):
            return None
    return None


def slot_names(cls: type) -> list[str]:
    """List the `__slots__` of a class and of its bases."""
    members = (item for ancestor in cls.__mro__[:-1] for item in vars(ancestor).items())
    slots = (name for name, value in members if isinstance(value, types.MemberDescriptorType))
    return [name for name in slots if not name.startswith("__")]


def fields_of(value: object) -> tuple[Fields, list[Any]]:
    """Take an instance of a plain class apart into items and attributes, without its own code."""
    base: Any = plain_base(type(value))
    attributes = dict(getattr(value, "__dict__", {}))
    attributes.update((n, getattr(value, n)) for n in slot_names(type(value)) if hasattr(value, n))
    keys, items = None, []
    if issubclass(base, dict):
        keys, items = tuple(base.keys(value)), list(base.values(value))
    elif base in (list, tuple):
        items = list(base.__iter__(value))
    return Fields(keys, tuple(attributes)), [*items, *attributes.values()]


def fill(value: Any, contents: tuple[Fields, list[object]]) -> None:
    """Put what `fields_of` gave into an empty instance. A tuple must have its items already."""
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

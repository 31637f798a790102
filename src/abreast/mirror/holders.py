"""Holders: the mutable places that a forward can read, behind one interface.

A holder reads its place as a dict of *contents*, and can write such a dict back. Contents are
shallow: a list inside a dict has a holder of its own. Holders bypass the methods that a subclass
overrides wherever they can, since those may have effects of their own.
"""

import collections
import gc
import random
import types
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container
from functools import cached_property, partial
from itertools import chain, compress, islice
from operator import is_
from typing import Any

import cloudpickle
import numpy as np
import torch

from abreast import torch_private
from abreast.torch_private import Ours, dict_version

Contents = dict[Any, Any]
"""A holder's values, by name or by position."""

FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
"""What a function holds outside its `__dict__` and its closure."""

CLASS = "__class__"
"""The key under which an object's class is listed among its attributes."""


class Extended(Contents):
    """Contents that are an earlier reading with more at its end, as those of a growing log are.

    Comparing, patching and fingerprinting them then takes time only for what has been added.
    """

    def __init__(self, base: Contents, added: Contents) -> None:
        super().__init__(base)
        self.update(added)
        self.added = added
        self._base: Contents | None = base
        if isinstance(base, Extended):
            base._base = None  # Otherwise the latest reading would keep all earlier ones alive.

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.items())

    def extends(self, earlier: Contents) -> bool:
        """Whether these contents were made by adding to that very reading."""
        return self._base is earlier


class Holder(ABC):
    """One mutable place, such as a list or the attributes of an object."""

    named = True
    """Whether each value has a key of its own and can be set alone. If not, keys are positions."""
    per_process = False
    """Whether all models on a worker share this place, so that each call has to set it again."""

    @property
    def target(self) -> object:
        """The object whose contents these are."""
        return self

    @abstractmethod
    def read(self) -> Contents: ...

    def read_since(self, earlier: Contents) -> Contents:
        """Read the contents, as `Extended` if the holder has only grown since `earlier`."""
        return self.read()

    @abstractmethod
    def write(self, contents: Contents) -> None: ...

    def mark(self) -> object:
        """Return a cheap summary that stays equal while the contents stay the same objects."""
        return [*map(id, self.read().values())]

    def put(self, key: Any, value: object) -> None:
        self.write({**self.read(), key: value})

    def remove(self, key: Any) -> None:
        self.write({name: value for name, value in self.read().items() if name != key})

    def follows(self, key: Any) -> bool:
        """Whether the object under this key is watched and copied too."""
        return True


class _OfContainer(Holder):
    """A holder of the items in a builtin container."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.container,)

    @property
    def target(self) -> object:
        return self.container


class Entries(_OfContainer):
    """A dict whose keys are numbers, strings and the like."""

    def __init__(self, container: Contents) -> None:
        super().__init__(container)
        # A subclass's methods may do anything, so the base's are used. An OrderedDict needs its
        # own, since those of `dict` would corrupt its order.
        ordered = isinstance(container, collections.OrderedDict)
        self._base: Any = collections.OrderedDict if ordered else dict

    def read(self) -> Contents:
        if type(self.container) is dict:
            return self.container.copy()
        return dict(self._base.items(self.container))

    def read_since(self, earlier: Contents) -> Contents:
        now = self.read()
        if _starts_with(now, earlier) and _starts_with(now.values(), earlier.values()):
            return Extended(earlier, last_items(now, len(now) - len(earlier)))
        return now

    def write(self, contents: Contents) -> None:
        self._base.clear(self.container)
        if self._base is dict:
            dict.update(self.container, contents)
        else:
            for key, value in contents.items():
                self.put(key, value)

    def put(self, key: Any, value: object) -> None:
        self._base.__setitem__(self.container, key, value)

    def remove(self, key: Any) -> None:
        self._base.pop(self.container, key, None)

    def mark(self) -> object:
        return [*self._base.keys(self.container), *map(id, self._base.values(self.container))]


class Pairs(_OfContainer):
    """A dict whose keys are objects, such as weights. Its keys and values alternate by position."""

    named = False

    def read(self) -> Contents:
        return dict(enumerate(chain.from_iterable(Entries(self.container).read().items())))

    def write(self, contents: Contents) -> None:
        items = [*contents.values()]
        Entries(self.container).write(dict(zip(items[::2], items[1::2], strict=True)))


class Items(_OfContainer):
    """A list or a deque."""

    named = False

    def read(self) -> Contents:
        return dict(enumerate(self.container))

    def read_since(self, earlier: Contents) -> Contents:
        items, known = [*self.container], len(earlier)
        if _starts_with(items, earlier.values()):
            return Extended(earlier, dict(enumerate(items[known:], known)))
        return dict(enumerate(items))

    def write(self, contents: Contents) -> None:
        if isinstance(self.container, list):
            list.__setitem__(self.container, slice(None), contents.values())
        else:
            self.container.clear()
            self.container.extend(contents.values())

    def mark(self) -> object:
        return [*map(id, self.container)]


def _starts_with(items: Collection[object], start: Collection[object]) -> bool:
    """Whether `items` has the very objects of `start`, and then some more."""
    return len(items) > len(start) and all(map(is_, items, start))


def last_items(contents: Contents, count: int) -> Contents:
    """Return the last `count` items, without going through the others."""
    return dict(reversed([*islice(reversed(contents.items()), count)]))


class Elements(_OfContainer):
    """A set. The positions of its elements mean nothing in another process."""

    named = False

    def read(self) -> Contents:
        return dict(enumerate(sorted(self.container, key=id)))

    def write(self, contents: Contents) -> None:
        # What stays is left in place, so that the set keeps its order as far as it can.
        set.intersection_update(self.container, contents.values())
        set.update(self.container, contents.values())


class Attributes(Holder):
    """An object's class and its `__dict__`.

    Args:
        followed: The names whose values are followed. None means all.
        hidden: The keys that are left out.
        weak: Hold the object weakly. The called module keeps its own snapshot, and would
            otherwise be in a cycle and not be freed as soon as the script drops it.
    """

    def __init__(
        self,
        owner: object,
        followed: Container[str] | None = None,
        hidden: Collection[str] = (),
        weak: bool = False,
    ) -> None:
        self.followed, self._hidden, self.weak = followed, hidden, weak
        self._owner: Callable[[], object] = weakref.ref(owner) if weak else lambda: owner

    def __reduce__(self) -> tuple[object, ...]:
        return Attributes, (self._owner(), self.followed, self._hidden)

    @property
    def target(self) -> Any:
        return self._owner()

    def read(self) -> Contents:
        owner = self._owner()
        contents = {CLASS: type(owner), **vars(owner)}
        # A wrapper of ours, such as an intercepted `forward`, is read as what it covers.
        for name in [*compress(contents, map(_is_ours, map(type, contents.values())))]:
            if (covered := contents[name].covered) is None:
                del contents[name]
            else:
                contents[name] = covered
        for name in (torch_private.COMPILED_CALL, *self._hidden):
            contents.pop(name, None)
        return contents

    def write(self, contents: Contents) -> None:
        present = [*self.read()]
        is_in_order = present == [*contents][: len(present)]
        if not is_in_order:
            for name in present:
                self.remove(name)
        for name, value in contents.items():
            self.put(name, value)

    def put(self, key: str, value: object) -> None:
        if key != CLASS:
            vars(self._owner())[key] = value
        elif type(self._owner()) is not value:
            object.__setattr__(self._owner(), CLASS, value)

    def remove(self, key: str) -> None:
        vars(self._owner()).pop(key, None)

    def mark(self) -> object:
        owner = self._owner()
        return type(owner), [*vars(owner)], [*map(id, vars(owner).values())]

    def follows(self, key: str) -> bool:
        return self.followed is None or key == CLASS or key in self.followed


_is_ours = partial(type.__subclasscheck__, Ours)


class _OfNames(Holder):
    """A holder that is written name by name, through its own `put` and `remove`."""

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            self.remove(name)
        for name, value in contents.items():
            self.put(name, value)


class Namespace(_OfNames):
    """Some names in a Python module, a class or a function, also those that are not set yet.

    Args:
        is_torch_or_stdlib: The owner is torch's or Python's own, which rebind their functions
            at will.
    """

    per_process = True

    def __init__(self, owner: Any, names: frozenset[str], is_torch_or_stdlib: bool = False) -> None:
        self.owner, self.names, self.is_torch_or_stdlib = owner, names, is_torch_or_stdlib
        self.table = self._find_table()
        self._sorted_names = sorted(names)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.owner, self.names, self.is_torch_or_stdlib)

    def _find_table(self) -> dict[str, object]:
        return table_of(self.owner)

    def read(self) -> Contents:
        # Each pass patches `torch` and `Tensor`, so each step reads hundreds of their names here.
        present = [*filter(self.table.__contains__, self._sorted_names)]
        return dict(zip(present, map(self.table.__getitem__, present), strict=True))

    def put(self, key: str, value: object) -> None:
        if not isinstance(self.owner, type):
            self.table[key] = value
        elif self.table.get(key, self) is not value:
            # Python caches the attributes of classes, so their dicts must not be written to.
            _builtin_method(self.owner, "__setattr__")(self.owner, key, value)

    def remove(self, key: str) -> None:
        if not isinstance(self.owner, type):
            self.table.pop(key, None)
        elif key in self.table:
            _builtin_method(self.owner, "__delattr__")(self.owner, key)

    def mark(self) -> object:
        return dict_version(self.table) if self.table else None


def _builtin_method(cls: type, name: str) -> Callable[..., None]:
    """Look up a method of a class's metaclass, past overrides that might store another value."""
    found = (vars(metaclass).get(name) for metaclass in type.mro(type(cls)))
    return next(each for each in found if isinstance(each, types.WrapperDescriptorType))


class Globals(Namespace):
    """The globals of the script's functions. On a worker those belong to no module."""

    def _find_table(self) -> dict[str, object]:
        return self.owner.__globals__


def table_of(owner: object) -> dict[str, object]:
    """Return the dict of a Python module, a function or a class, and not a read-only proxy."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


class Slots(_OfNames):
    """Attributes outside any dict: an object's `__slots__`, or a function's code and defaults."""

    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        self.owner, self.names = owner, names
        self.per_process = isinstance(owner, types.FunctionType)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.owner, self.names)

    @cached_property
    def readers(self) -> list[Callable[[], object]]:
        """For each name, a callable in C that gives its value, or raises if that is not set."""
        return [*map(self._reader, self.names)]

    def _reader(self, name: str) -> Callable[[], object]:
        return partial(getattr if self.per_process else object.__getattribute__, self.owner, name)

    def read(self) -> Contents:
        contents = {}
        for name, reader in zip(self.names, self.readers, strict=True):
            try:
                contents[name] = reader()
            except (AttributeError, ValueError):
                continue
        return contents

    def put(self, key: str, value: object) -> None:
        object.__setattr__(self.owner, key, value)

    def remove(self, key: str) -> None:
        object.__delattr__(self.owner, key)


class Closure(Slots):
    """Some of the variables that a function closes over."""

    def _cell(self, name: str) -> types.CellType:
        function: Any = self.owner
        return function.__closure__[function.__code__.co_freevars.index(name)]

    def _reader(self, name: str) -> Callable[[], object]:
        return partial(getattr, self._cell(name), "cell_contents")

    def put(self, key: str, value: object) -> None:
        self._cell(key).cell_contents = value

    def remove(self, key: str) -> None:
        del self._cell(key).cell_contents


class Sealed(Holder):
    """An object that cannot be looked into, such as a NumPy array or a random generator.

    A checksum of its value shows whether it has changed. Only the `RESTORABLE` types can be put
    back.
    """

    named = False

    RESTORABLE = (
        np.ndarray,
        np.random.Generator,
        np.random.RandomState,
        torch.Generator,
        random.Random,
    )

    def __init__(self, value: object) -> None:
        self.value = value

    @property
    def target(self) -> object:
        return self.value

    def read(self) -> Contents:
        value = self.value
        state: object = None
        if isinstance(value, np.ndarray):
            state = value.copy()
        elif isinstance(value, np.random.Generator):
            state = value.bit_generator.state
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state = value.get_state()
        elif isinstance(value, random.Random):
            state = value.getstate()
        # The new object makes any two readings differ, so only `mark` decides.
        return {"state": state, "read": object()}

    def write(self, contents: Contents) -> None:
        value, state = self.value, contents["state"]
        if isinstance(value, np.ndarray):
            value[...] = state
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, torch.Generator | np.random.RandomState):
            value.set_state(state)
        elif isinstance(value, random.Random):
            value.setstate(state)

    def mark(self) -> object:
        value = self.value
        if isinstance(value, torch.Generator):
            value = value.get_state().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
        return zlib.crc32(cloudpickle.dumps(value))

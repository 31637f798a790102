"""The mutable places of a model, behind one interface: read, write, and a cheap mark."""

import collections
import gc
import random
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter, call
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from abreast import torch_private
from abreast.torch_private import Ours

Contents = dict[Any, Any]


class Holder(ABC):
    """One mutable place that a forward can reach, such as a list or an object's attributes."""

    named = True
    """Whether its entries have keys of their own, so that each can be set alone."""

    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def write(self, contents: Contents) -> None: ...

    @abstractmethod
    def mark(self) -> Any:
        """Something that stays equal for as long as the contents stay the same objects."""

    def put(self, key: Any, value: Any) -> None:
        self.write({**self.read(), key: value})


class Entries(Holder):
    """A dict."""

    def __init__(self, container: dict[Any, Any]) -> None:
        self.container = container
        # A subclass's own methods may do anything, but an OrderedDict breaks without its own.
        ordered = isinstance(container, collections.OrderedDict)
        self._base: Any = collections.OrderedDict if ordered else dict

    def __reduce__(self) -> Any:
        return Entries, (self.container,)

    def read(self) -> Contents:
        return dict(self._base.items(self.container))

    def write(self, contents: Contents) -> None:
        self._base.clear(self.container)
        for key, value in contents.items():
            self.put(key, value)

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.container, key, value)

    def mark(self) -> Any:
        return [*self._base.keys(self.container), *map(id, self._base.values(self.container))]


class Attributes(Holder):
    """An object's `__dict__`."""

    def __init__(self, owner: Any, weak: bool = False) -> None:
        # The called module keeps its snapshot. Held weakly, it is freed as soon as it is dropped.
        self.weak = weak
        self._owner: Any = weakref.ref(owner) if weak else lambda: owner

    def __reduce__(self) -> Any:
        return Attributes, (self.owner,)

    @property
    def owner(self) -> Any:
        return self._owner()

    def read(self) -> Contents:
        return {name: v for name, v in vars(self._owner()).items() if is_state(name, v)}

    def write(self, contents: Contents) -> None:
        attributes = vars(self._owner())
        for name in self.read().keys() - contents.keys():
            del attributes[name]
        attributes.update(contents)

    def put(self, key: Any, value: Any) -> None:
        vars(self._owner())[key] = value

    def mark(self) -> Any:
        return [*map(id, vars(self._owner()).values())]


def is_state(name: str, value: Any) -> bool:
    return not issubclass(type(value), Ours) and name != torch_private.COMPILED_CALL


class Items(Holder):
    """A list, a deque or a set."""

    named = False

    def __init__(self, container: Any) -> None:
        self.container = container

    def read(self) -> Contents:
        return dict(enumerate(self.container))

    def write(self, contents: Contents) -> None:
        self.container.clear()
        add = self.container.update if isinstance(self.container, set) else self.container.extend
        add(contents.values())

    def mark(self) -> Any:
        return [*map(id, self.container)]


class Variable(Holder):
    """One name that a worker shares between all its models, so it is set before every call."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    @abstractmethod
    def get(self) -> Any:
        """Raises `KeyError`, `AttributeError` or `ValueError` while it is not set."""

    @abstractmethod
    def unset(self) -> None: ...

    def read(self) -> Contents:
        try:
            return {self.name: self.get()}
        except (KeyError, AttributeError, ValueError):
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.put(self.name, contents[self.name])
        elif self.read():
            self.unset()

    def mark(self) -> Any:
        return [*map(id, self.read().values())]

    def reader(self) -> Callable[[], object]:
        """Gives the same object for as long as the variable stays the same, and does so quickly."""
        return lambda: self.read().get(self.name, self)


class Global(Variable):
    """A global as one function sees it: a worker's copy of a function has globals of its own."""

    def get(self) -> Any:
        return self.owner.__globals__[self.name]

    def reader(self) -> Callable[[], object]:
        return partial(self.owner.__globals__.get, self.name, self)

    def put(self, key: Any, value: Any) -> None:
        self.owner.__globals__[self.name] = value

    def unset(self) -> None:
        del self.owner.__globals__[self.name]


class Cell(Variable):
    """A variable that a function closes over."""

    def _cell(self) -> Any:
        return self.owner.__closure__[self.owner.__code__.co_freevars.index(self.name)]

    def get(self) -> Any:
        return self._cell().cell_contents

    def put(self, key: Any, value: Any) -> None:
        self._cell().cell_contents = value

    def unset(self) -> None:
        del self._cell().cell_contents


class ClassAttribute(Variable):
    """An attribute of a class or of a Python module."""

    def get(self) -> Any:
        return vars(self.owner)[self.name]

    def reader(self) -> Callable[[], object]:
        return partial(vars(self.owner).get, self.name, self)

    def put(self, key: Any, value: Any) -> None:
        if self.read().get(self.name, self) is not value:
            setattr(self.owner, self.name, value)

    def unset(self) -> None:
        delattr(self.owner, self.name)


class Field(Variable):
    """One of an object's `__slots__`."""

    def get(self) -> Any:
        return object.__getattribute__(self.owner, self.name)

    def put(self, key: Any, value: Any) -> None:
        object.__setattr__(self.owner, self.name, value)

    def unset(self) -> None:
        object.__delattr__(self.owner, self.name)


class Code(Holder):
    """Shows that a class, a function or `nn.functional` was patched, or a module's class replaced.

    A worker's copy watches nothing.
    """

    named = False

    def __init__(
        self,
        classes: Collection[type] = (),
        functions: Sequence[FunctionType] = (),
        modules: Sequence[torch.nn.Module] = (),
    ) -> None:
        classes = {*classes} - {torch.nn.Module}  # Dynamo patches that one.
        of_classes = gc.get_referents(*map(vars, classes))  # The dicts behind the proxies.
        self._tables: list[dict[str, Any]] = [*of_classes, *map(vars, functions)]
        self._library = vars(torch.nn.functional) if self._tables else {}
        self._known: tuple[object, object] = None, None
        self._functions, self._modules = functions, [*map(weakref.ref, modules)]
        self._methods = [
            (table, name)
            for table in of_classes
            for name, member in table.items()
            if type(member) is FunctionType
        ]

    def __reduce__(self) -> Any:
        return Code, ()

    def read(self) -> Contents:
        return {"read": object()}

    def write(self, contents: Contents) -> None:
        pass

    def mark(self) -> Any:
        tables = *self._tables, self._library
        stamp = [*map(torch_private.dict_version, tables)], [*map(len, tables)]
        if stamp != self._known[0]:
            self._known = stamp, self._members()
        code = [*map(attrgetter("__code__"), self._functions)]
        return self._known[1], code, [*map(type, map(call, self._modules))]

    def _members(self) -> object:
        # Python adds names of its own, as when an instance is first pickled. So does Dynamo.
        tag = torch_private.DYNAMO_TAG
        sizes = [
            len(t) - ("__slotnames__" in t) - ("__annotations__" in t) - (tag in t)
            for t in self._tables
        ]
        return sizes, [table.get(name) for table, name in self._methods], [*self._library.values()]


class Sealed(Holder):
    """An object that cannot be looked into. Its value is compared, and put back where possible."""

    named = False

    RESTORABLE = (
        np.ndarray,
        np.random.Generator,
        np.random.RandomState,
        torch.Generator,
        random.Random,
    )

    def __init__(self, value: Any) -> None:
        self.value = value

    def read(self) -> Contents:
        value = self.value
        state: Any = None
        if isinstance(value, np.ndarray):
            state = value.copy()
        elif isinstance(value, np.random.Generator):
            state = value.bit_generator.state
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state = value.get_state()
        elif isinstance(value, random.Random):
            state = value.getstate()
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

    def mark(self) -> Any:
        value = self.value
        if isinstance(value, torch.Generator):
            value = value.get_state().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, zlib.crc32(np.ascontiguousarray(value).view(np.uint8).data)
        return zlib.crc32(cloudpickle.dumps(value))

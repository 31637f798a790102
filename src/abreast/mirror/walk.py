"""Finds everything that a module's forward can reach: attributes, closures, globals, classes.

In the user's own code only the names that reachable code mentions are followed. A `train_model`
method, the loader it reads and the history it keeps are neither watched nor sent to workers.
"""

import builtins
import collections
import dis
import enum
import functools
import inspect
import io
import logging
import re
import socket
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from abreast import torch_private
from abreast.errors import is_user_file
from abreast.mirror import holders
from abreast.mirror.holders import Holder
from abreast.tree import ATOMS, plain_base, slot_names

MAX_HOLDERS = 200_000
LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_CONSTANTS = (
    *(*ATOMS, *LOCKS, enum.Enum, re.Pattern, logging.Logger, np.dtype, np.ufunc, weakref.ref),
    *(types.MethodDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
)
_RESOURCES = (
    *(io.IOBase, socket.socket, threading.Thread, Iterator, *weakref.ProxyTypes),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.utils.data.DataLoader, torch.utils.data.Dataset),
)
_TRAINERS = {"Trainer", "Accelerator", "Fabric"}
"""Frameworks leave these on a model, and through them it reaches the whole program."""
_CACHED_FUNCTION = type(functools.cache(print))
_DYNAMIC_ACCESS = {"getattr", "vars", "__dict__", "attrgetter"}
_once_patched: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
"""Workers keep a patch until they are told otherwise, so these names are followed for good."""


def is_importable(value: Any) -> bool:
    """Whether a worker gets this function or class by importing it."""
    module = getattr(value, "__module__", None)
    found: Any = None if module in (None, "__main__") else sys.modules.get(module or "")
    for part in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found is value


def is_user_module(module: Any) -> bool:
    path = getattr(module, "__file__", None)
    return is_user_file(path) if path else getattr(module, "__name__", "") == "__main__"


def _is_user_class(cls: type) -> bool:
    if any(isinstance(member, types.MethodDescriptorType) for member in vars(cls).values()):
        return False  # It is from an extension, whatever module it names.
    return cls.__module__ not in sys.modules or is_user_module(sys.modules[cls.__module__])


def is_users(code: Any) -> bool:
    """Whether a function or a class is from the user's own files."""
    if isinstance(code, type):
        return _is_user_class(code)
    module = sys.modules.get(code.__globals__.get("__name__", ""))
    return is_user_file(code.__code__.co_filename) and is_user_module(module)


def _stays_at_home(value: Any) -> bool:
    """Whether a value has state that can be neither copied to a worker nor put back."""
    cls = type(value)  # A weak proxy would answer `isinstance` for its target.
    if issubclass(
        cls, (*_CONSTANTS, Tensor, nn.Module, type, types.FunctionType, types.ModuleType)
    ):
        return False
    if cls in (dict, list, tuple, set, collections.OrderedDict):
        return False
    if issubclass(cls, _RESOURCES):
        return True
    if cls is _CACHED_FUNCTION:  # Its cache cannot be looked into.
        return is_user_file(
            getattr(getattr(inspect.unwrap(value), "__code__", None), "co_filename", "<frozen ")
        )
    if any(base.__name__ in _TRAINERS and not _is_user_class(base) for base in cls.__mro__):
        return True
    if plain_base(cls) or issubclass(cls, dict | set | collections.deque) or _fixed_parts(value):
        return False
    try:
        holders.Sealed(value).mark()
    except Exception:
        return True
    return False


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All names and name-like strings in a function, and those among them that are globals."""
    strings = (value for value in code.co_consts if isinstance(value, str))
    names = {*code.co_names, *filter(str.isidentifier, strings)}
    found = {op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names |= _names_in(inner)[0]
            found |= _names_in(inner)[1]
    return frozenset(names), frozenset(found)


class Walk:
    """The holders that a module's methods of these `names` can reach, and what stays at home.

    `given` are the user's functions and classes that are passed to those methods.
    """

    def __init__(self, root: nn.Module, names: Iterable[str], given: Iterable[object] = ()) -> None:
        self.holders: list[Holder] = []
        self.modules: list[int] = []
        """The holder of each module's attributes. The root's is first."""
        self.instances: set[int] = set()
        """The objects that are watched attribute by attribute, and so are sent that way."""
        self.by_name: set[int] = set()
        """The holders of which only the entries in `names` are followed."""
        self.names: set[str] = set()
        self.pinned: list[Tensor] = []
        """Tensors that sit where they cannot be swapped, as in a tuple."""
        self.withheld: dict[int, str] = {}
        """By id: what stays at home, and the name under which it was found."""
        self.resources: list[tuple[int, Any, str]] = []
        """The holder, key and name of each file or the like. Not even home's replica may use them,
        since a call that is rolled back would use them twice."""
        self.exposed: set[int] = set()
        """The ids of the modules that can be reached in more ways than through one parent."""
        self.own_hooks: dict[int, str] = {}
        """By id: the hooks that are part of the model, and the package that each is from."""
        self.obstacle: str | None = None
        self._seen: dict[int, Any] = {}
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._waiting: dict[str, list[tuple[Any, Callable[[], None]]]] = {}
        self._classes: set[type] = set()
        self._library_classes: set[type] = set()
        self.user_modules: set[str] = set()
        """The names of the Python modules that the user's functions and classes are from."""
        self._root_id = id(root)
        classes = {base for cls in set(map(type, root.modules())) for base in cls.__mro__}
        self.installed = {c for c in classes if not _is_user_class(c) and _package(c) != "torch"}
        """The model's classes that come from installed packages."""
        self._makers = set(map(_package, self.installed))

        self._visit(root, type(root).__name__)
        self._learn(["forward", *names])
        self._queue.extend(functools.partial(self._visit, each, "an argument") for each in given)
        self._patched_methods(nn.functional)
        while self._queue and len(self.holders) < MAX_HOLDERS:
            self._queue.popleft()()
        modules = [x for x in self._seen.values() if issubclass(type(x), nn.Module)]
        functions = [x for x in self._seen.values() if type(x) is types.FunctionType]
        own = {base for cls in self._classes for base in cls.__mro__ if _is_user_class(base)}
        self.holders.append(holders.Code(own | self._library_classes, functions, modules))
        if self._queue:
            self.obstacle = f"it can reach more than {MAX_HOLDERS} containers and objects"
        for name, waiting in self._waiting.items():
            for value, _ in waiting:
                if id(value) not in self._seen and not issubclass(type(value), (*_CONSTANTS, type)):
                    self.withheld[id(value)] = name
        self._queue.clear()
        self._waiting.clear()
        self._seen.clear()

    def follows(self, index: int, key: Any) -> bool:
        return index not in self.by_name or self._is_known(key)

    def _is_known(self, name: str) -> bool:
        return name in self.names or not self.names.isdisjoint(_DYNAMIC_ACCESS)

    def _learn(self, names: Iterable[str]) -> None:
        self.names.update(names)
        for name in [name for name in self._waiting if self._is_known(name)]:
            self._queue.extend(action for _, action in self._waiting.pop(name))

    def _once_named(self, name: str, value: Any, action: Callable[[], None]) -> None:
        if self._is_known(name):
            self._queue.append(action)
        else:
            self._waiting.setdefault(name, []).append((value, action))

    def _hold(self, holder: Holder, name: str = "") -> None:
        index = len(self.holders)
        self.holders.append(holder)
        for key, value in holder.read().items():
            if not issubclass(type(value), ATOMS):
                self._follow(index, key, value, name)

    def _follow(self, index: int, key: Any, value: Any, name: str = "") -> None:
        label = key if isinstance(key, str) and not name else name
        if _stays_at_home(value):
            self.withheld[id(value)] = label
            self.resources.append((index, key, label))
        elif isinstance(value, Tensor):  # The snapshot finds these where they lie.
            self._seen[id(value)] = value
        else:
            self._queue.append(functools.partial(self._visit, value, label))

    def _visit(self, value: Any, name: str) -> None:
        if _stays_at_home(value):  # It sits where no stand-in can take its place.
            self.obstacle = f"it can reach `{name}`, which cannot be sent to a worker"
            return
        if isinstance(value, Tensor):
            self.pinned.append(value)
        if type(value) is weakref.ref and not isinstance(value(), Tensor | None):
            self._queue.append(functools.partial(self._visit, value(), name))
        if isinstance(value, nn.Module) and id(value) in self._seen:
            self.exposed.add(id(value))
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value, constructed=True)
        elif isinstance(value, types.ModuleType):
            if is_user_module(value):
                self._members(value, ())
        elif isinstance(value, nn.Module):
            self._module(value)
        elif (parts := _fixed_parts(value)) is not None:
            self._queue.extend(functools.partial(self._visit, part, name) for part in parts)
        elif not isinstance(value, Tensor):
            self._object(value, name)

    def _object(self, value: Any, name: str) -> None:
        cls = type(value)
        if isinstance(value, dict):
            self._hold(holders.Entries(value), name)
        elif isinstance(value, list | set | collections.deque):
            self._hold(holders.Items(value), name)
        elif plain_base(cls) is None:
            self.holders.append(holders.Sealed(value))
        if plain_base(cls) not in (None, cls) or cls is types.SimpleNamespace:
            self._instance(value)

    def _instance(self, value: Any, special: Iterable[str] = ()) -> None:
        cls = type(value)
        self.instances.add(id(value))
        self._class(cls, constructed=False)
        for name in slot_names(cls):
            self._hold(holders.Field(value, name))
        if not hasattr(value, "__dict__"):
            return
        index, holder = len(self.holders), holders.Attributes(value, id(value) == self._root_id)
        self.holders.append(holder)
        if all(_is_user_class(base) or base in (nn.Module, object) for base in cls.__mro__):
            self.by_name.add(index)
        for key, item in holder.read().items():
            if key not in special and not issubclass(type(item), ATOMS):
                follow = functools.partial(self._follow, index, key, item)
                if index in self.by_name:
                    self._once_named(key, item, follow)
                else:
                    follow()

    def _module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = "it is or holds a TorchScript module, whose calls cannot be watched"
            return
        attributes = vars(module)
        unread = {*torch_private.BOOKKEEPING}
        if torch_private.compiled_original(module) is not None:
            unread = {*attributes} - {*torch_private.CALL_HOOKS, *torch_private.REGISTRIES}
        self._instance(module, {*unread, *torch_private.CALL_HOOKS, *torch_private.REGISTRIES})
        self.modules.append(len(self.holders) - 1)
        for name in unread:
            if (value := attributes.get(name)) and not isinstance(value, (*ATOMS, set)):
                self.withheld[id(value)] = name
        for name in torch_private.REGISTRIES:
            self._visit(attributes[name], "")
        for name in torch_private.CALL_HOOKS:
            self.holders.append(holders.Entries(attributes[name]))
            for hook in attributes[name].values():
                if "forward" in name and self._belongs_to_the_model(hook):
                    self.own_hooks[id(hook)] = _package(hook)
                    self._visit(hook, name)
                    self._learn([getattr(hook, "name", "")])
                else:
                    self._waiting.setdefault(f"a hook in {name}", []).append((hook, lambda: None))

    def _belongs_to_the_model(self, hook: Any) -> bool:
        """It only computes a weight, or comes from an installed package that the model is from."""
        return isinstance(hook, _WEIGHT_HOOKS) or _package(hook) in self._makers

    def _class(self, cls: type, constructed: bool) -> None:
        if constructed:
            self._learn(["__init__", "__new__", "__post_init__"] if _is_user_class(cls) else [])
        if cls in self._classes or issubclass(cls, enum.Enum):
            return
        self._classes.add(cls)
        # A library calls what the user overrides, without the user's code naming it.
        inherited = {n for base in cls.__mro__ if not _is_user_class(base) for n in vars(base)}
        for base in cls.__mro__:
            if _is_user_class(base):
                self.user_modules.add(base.__module__)
                self._members(base, inherited - {"__init__"})
            elif issubclass(base, nn.Module) and base not in self._library_classes:
                self._library_classes.add(base)
                self._patched_methods(base)

    def _patched_methods(self, cls: type | types.ModuleType) -> None:
        """A worker imports a library's class afresh, without what was put on it since."""
        names = _once_patched.setdefault(cls, set())
        for name, member in vars(cls).items():
            if isinstance(member, types.FunctionType) and is_users(member):
                names.add(name)
        for name in sorted(names):
            self._hold(holders.ClassAttribute(cls, name))

    def _members(self, owner: Any, always: Iterable[str]) -> None:
        for name, value in list(vars(owner).items()):
            special = name.startswith(("__", "_abc_"))
            if special and (name == "__wrapped__" or not isinstance(value, types.FunctionType)):
                continue
            hold = functools.partial(self._hold, holders.ClassAttribute(owner, name))
            if name in always or (special and name != "__init__"):
                self._queue.append(hold)
            else:
                self._once_named(name, value, hold)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        innermost = getattr(inspect.unwrap(function), "__code__", code)
        if is_user_file(code.co_filename):
            self.user_modules.add(function.__globals__.get("__name__", ""))
            names, global_names = _names_in(code)
            self._learn(names)
            for name in sorted(global_names):
                if name in function.__globals__ or not hasattr(builtins, name):
                    self._hold(holders.Global(function, name))
            for name in "__defaults__", "__kwdefaults__":
                if getattr(function, name):
                    self._hold(holders.Field(function, name), function.__name__)
            self._members(function, ())
        elif is_importable(function) and not is_user_file(innermost.co_filename):
            return
        for name in code.co_freevars:
            if name != "__class__":
                self._hold(holders.Cell(function, name))


def _fixed_parts(value: Any) -> Iterator[Any] | None:
    """What an immutable container or a wrapper around a function holds."""
    if isinstance(value, tuple | frozenset):
        return iter(value)
    if isinstance(value, types.MethodType):
        return iter((value.__self__, value.__func__))
    if isinstance(value, types.BuiltinFunctionType):  # Such as `history.append`.
        return iter(() if isinstance(value.__self__, types.ModuleType) else (value.__self__,))
    if isinstance(value, functools.partial):
        return iter((value.func, *value.args, value.keywords))
    if isinstance(value, staticmethod | classmethod):
        return iter((value.__func__,))
    if isinstance(value, property):
        return iter((value.fget, value.fset))
    if isinstance(value, functools.cached_property):
        return iter((value.func,))
    return None

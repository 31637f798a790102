"""Follows all that the functions which ran can read, from one object to the next.

A function reads its globals, its closure and its default arguments. From those and from its
arguments it gets at containers, objects, classes and Python modules. Containers and objects are
watched in full. Of a class or a Python module only the names that some function mentions are, which
covers the names that are not set yet.

A *namespace* is a Python module, a class, or a function's attributes or globals. Code *mentions* a
name that occurs in its bytecode, and to *read* a function is to collect the names that it mentions.
"""

import builtins
import collections
import contextlib
import enum
import functools
import importlib.util
import inspect
import logging
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror import holders, single_dispatch, triton_kernels
from abreast.mirror.holders import FUNCTION_FIELDS, Holder
from abreast.mirror.origins import (
    Mentions,
    Origin,
    Scope,
    is_importable,
    mentions,
    module_of,
    origin_of,
    origin_of_scope,
)
from abreast.mirror.parametrizations import CachedWeights
from abreast.mirror.snapshot import is_atom
from abreast.mirror.tracing import Code
from abreast.sharding.opaque import outside
from abreast.tree import ATOMS, plain_base, slot_names

MAX_HOLDERS = 200_000
LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
"""For each class of lock: the function that makes a new one."""
CONSTANTS = (
    *(*ATOMS, *LOCKS, enum.Enum, re.Pattern, logging.Logger, np.dtype, np.ufunc, weakref.ref),
    *(types.MethodDescriptorType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.CodeType, types.WrapperDescriptorType, *torch_private.OPERATOR_TYPES),
)
"""Objects that hold nothing to follow, and of which a worker gets an equal one."""


_CONSTRUCTION = {"__init__", "__new__", "__post_init__"}
_NOT_IN_A_FORWARD = {"__class__", "__dir__", "__init_subclass__", "__subclasshook__", "__sizeof__"}
_NOT_IN_A_FORWARD |= {"__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"}
_DUNDER_METHODS = frozenset(
    name
    for cls in (int, list, dict, property, Tensor, nn.Module, contextlib.ExitStack, Iterator)
    for name in dir(cls)
    if name.startswith("__") and callable(getattr(cls, name, None))
)
SPECIAL_METHODS = (_DUNDER_METHODS - _CONSTRUCTION - _NOT_IN_A_FORWARD) | {"__missing__"}
"""Python calls these without any code naming them."""

_PER_PROCESS_MODULES = (
    *("sys", "torch._", "torch.ops", "torch.classes"),
    *("torch.cuda", "torch.backends", "torch.distributed", "torch.version"),
)
"""Prefixes of the modules whose variables describe one process, and so are not watched."""
_IMMUTABLE_TYPE = 1 << 8
"""CPython's `Py_TPFLAGS_IMMUTABLETYPE`. Nothing can be assigned to such a class."""


@dataclass
class NamespaceProgress:
    """Which names the search has looked at in one namespace."""

    owner: Any
    origin: Origin
    holder: type[holders.Namespace] = holders.Namespace
    by_attribute: bool = False
    """Whether code can get at the owner itself, and so may read any mentioned name from it."""
    was_listed: bool = False
    """All its names have been considered, for code that computes names."""
    cursor: int = 0
    """How many of the mentioned names have been considered."""
    wanted: set[str] = field(default_factory=set)
    """Names that have yet to be considered, beside the mentioned ones from `cursor` on."""
    considered: set[str] = field(default_factory=set)
    new: set[str] = field(default_factory=set)
    """The names that are followed, and have no holder yet."""

    @functools.cached_property
    def table(self) -> Scope:
        is_globals = self.holder is holders.Globals
        return self.owner.__globals__ if is_globals else holders.table_of(self.owner)


class StateSearch:
    """A breadth-first search for holders. A subclass says where to start, and what to leave out.

    The search has two halves that feed each other. Visiting objects turns up classes, modules and
    functions. *Reading* a function's code turns up names, which are then looked up in those.

    Args:
        root: The module that is called. Nothing here keeps it alive.
    """

    def __init__(self, root: nn.Module) -> None:
        self.holders: list[Holder] = []
        self.labels: list[str] = []
        """For each holder: the name under which it was found, for messages."""
        self._root_id = id(root)
        self._seen: dict[int, object] = {}
        """By id: the values visited. Holding them keeps their ids from being used again."""
        self._queue: collections.deque[Callable[[], None]] = collections.deque()
        self._namespaces: dict[tuple[type, int], NamespaceProgress] = {}
        self._mentioned: list[str] = []
        """The names that the code mentions, in the order in which they were found."""
        self._known_names: set[str] = set()
        """The same names, as a set."""
        self._is_dynamic = False
        """Whether some code may read attributes under names that it computes."""
        self._read_codes: dict[int, types.CodeType] = {}
        self._unread: dict[int, list[types.FunctionType]] = {}
        """By the id of their code: the functions that were found, but are not known to run."""
        self._watched_functions: set[int] = set()
        self._classes: set[type] = set()
        self._importers: list[tuple[Mentions, Scope]] = []
        """The functions that have import statements, each as its mentions and its globals."""
        self._ownerless: dict[int, set[str]] = {}
        """By the id of some globals that have no holder yet: the names that are read from them."""

    # What a subclass decides

    def _admits(self, names: NamespaceProgress, name: str, value: object) -> bool:
        """Whether to watch a name that is set in a Python module, a class or a function."""
        return True

    def _followed_names(self, value: object) -> Container[str] | None:
        """Return the names of an object's attributes that are followed. None means all."""
        return None

    def _visit_opaque(self, value: object, label: str) -> None:
        """Deal with an object that has no attributes or items to look at."""
        self.add(holders.Sealed(value), label)

    def _follow(self, index: int, key: object, value: object, label: str) -> None:
        """Queue a value that the holder at `index` has under `key`."""
        self._enqueue(value, label)

    # The search

    def finish(self) -> None:
        """Follow everything that is pending, and then add the holders for the names found."""
        while len(self.holders) < MAX_HOLDERS:
            if self._queue:
                self._queue.popleft()()
                continue
            for names in [*self._namespaces.values()]:
                self._consider(names)
            if not self._queue:
                break
        for names in self._namespaces.values():
            if not names.new:
                continue
            is_torch_or_stdlib = names.origin is Origin.TORCH_OR_STDLIB
            is_module = isinstance(names.owner, types.ModuleType)
            # Most of torch's modules are found only because some attribute has their name.
            if is_torch_or_stdlib and is_module and names.new.isdisjoint(names.table):
                continue
            holder = names.holder(names.owner, frozenset(names.new), is_torch_or_stdlib)
            self.add(holder, name_of(names))
            names.new = set()

    def add(self, holder: Holder, label: str) -> int:
        """Add a holder, and return its index."""
        self.holders.append(holder)
        self.labels.append(label)
        return len(self.holders) - 1

    def _enqueue(self, value: object, label: str) -> None:
        if not is_atom(value):
            self._queue.append(functools.partial(self._visit, value, label))

    def _add_and_follow(self, holder: Holder, label: str, *, by_key: bool = False) -> None:
        """Add a holder and follow its values, which are labelled with their keys if `by_key`."""
        index = self.add(holder, label)
        for key, value in holder.read().items():
            if not is_atom(value):
                self._follow(index, key, value, key if by_key else label)

    def _visit(self, value: Any, label: str) -> None:
        """Add the holders for one value, and queue what it refers to."""
        kind = type(value)  # A weak proxy would answer `isinstance` for its target.
        if kind is weakref.ref and not isinstance(value(), Tensor | None):
            self._enqueue(value(), label)
        # The members of the user's enums may have attributes, and the classes may have methods.
        is_users_enum = issubclass(kind, enum.Enum) and origin_of(kind) is Origin.USER
        if issubclass(kind, (*CONSTANTS, Tensor)) and not is_users_enum:
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = None if id(value) == self._root_id else value
        if kind is types.FunctionType and (registry := single_dispatch.registry_of(value)):
            self._enqueue(registry, label)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class_once(value)
        elif issubclass(kind, types.ModuleType):
            self._visit_python_module(value)
        elif issubclass(kind, nn.Module):
            self._visit_module(value)
        elif (parts := fixed_parts(value)) is not None:
            for part in parts:
                self._enqueue(part, label)
        else:
            self._visit_object(value, label)

    def _visit_object(self, value: object, label: str) -> None:
        kind = type(value)
        if isinstance(value, dict):
            has_plain_keys = all(map(is_atom, dict.keys(value)))
            holder = holders.Entries(value) if has_plain_keys else holders.Pairs(value)
            self._add_and_follow(holder, label)
        elif isinstance(value, list | collections.deque):
            self._add_and_follow(holders.Items(value), label)
        elif isinstance(value, set):
            self._add_and_follow(holders.Elements(value), label)
        elif plain_base(kind) is None and not isinstance(value, enum.Enum):
            self._visit_opaque(value, label)
        has_attributes = plain_base(kind) not in (None, kind) or kind is types.SimpleNamespace
        if has_attributes or isinstance(value, enum.Enum):
            self._visit_instance(value, label)

    def _visit_instance(
        self, value: object, label: str, skipped: Container[str] = (), hidden: tuple[str, ...] = ()
    ) -> None:
        """Watch an object's attributes, and follow all but the `skipped` ones."""
        self._visit_class_once(type(value))
        if slots := slot_names(type(value)):
            self._add_and_follow(holders.Slots(value, tuple(slots)), label, by_key=True)
        if not hasattr(value, "__dict__"):
            return
        is_root = id(value) == self._root_id
        holder = holders.Attributes(value, self._followed_names(value), hidden, weak=is_root)
        index = self.add(holder, label)
        for key, item in holder.read().items():
            if key not in skipped and key != holders.CLASS and not is_atom(item):
                self._visit_attribute(index, key, item)

    def _visit_attribute(self, index: int, key: str, value: object) -> None:
        if self.holders[index].follows(key):
            self._follow(index, key, value, key)

    def _visit_module(self, module: nn.Module) -> None:
        """Watch an `nn.Module`: its attributes, its weights and submodules, and its hooks.

        Torch's bookkeeping is not followed, and neither is what a compiler's wrapper keeps.
        """
        attributes = vars(module)
        label = type(module).__name__
        tables = {*torch_private.CALL_HOOKS, *torch_private.REGISTRIES}
        skipped = {*torch_private.BOOKKEEPING, *tables}
        hidden: tuple[str, ...] = ()
        if torch_private.compiled_original(module) is not None:
            skipped = {*attributes}
            hidden = holders.CLASS, "forward"
        self._visit_instance(module, label, skipped, hidden)
        self._note_module(module, skipped - tables)
        for name in torch_private.REGISTRIES:
            self._seen[id(attributes[name])] = attributes[name]
            self._add_and_follow(holders.Entries(attributes[name]), label, by_key=True)
        for name in torch_private.CALL_HOOKS:
            self.add(holders.Entries(attributes[name]), name)
            for hook in attributes[name].values():
                self._visit_hook(hook, name)
        if torch_private.parametrization_cache_keys(module):
            self._add_and_follow(CachedWeights(module), "parametrize.cached()")

    def _note_module(self, module: nn.Module, skipped: Iterable[str]) -> None:
        """Take note of the module whose holder was just added, and of its unfollowed attributes."""

    def _visit_hook(self, hook: object, table: str) -> None:
        self._enqueue(hook, table)

    # Classes and Python modules

    def _names_of(
        self, owner: Any, holder: type[holders.Namespace] = holders.Namespace
    ) -> NamespaceProgress:
        """Return the record of a namespace, which is new if the search has not met it before."""
        key = holder, id(owner.__globals__ if holder is holders.Globals else owner)
        if key not in self._namespaces:
            self._namespaces[key] = NamespaceProgress(owner, origin_of(owner), holder)
        return self._namespaces[key]

    def _visit_class_once(self, cls: type) -> None:
        if cls not in self._classes:
            self._classes.add(cls)
            self._visit_class(cls)

    def _visit_class(self, cls: type) -> None:
        for base in (*cls.__mro__, *type(cls).__mro__):
            if not base.__flags__ & _IMMUTABLE_TYPE:
                names = self._names_of(base)
                names.by_attribute = True
                names.wanted |= SPECIAL_METHODS

    def _visit_python_module(self, module: types.ModuleType) -> None:
        name = str(vars(module).get("__name__"))
        origin = origin_of(module)
        if origin is Origin.TORCH_OR_STDLIB and name.startswith(_PER_PROCESS_MODULES):
            return
        if origin is Origin.USER or sys.modules.get(name) is module:
            self._names_of(module).by_attribute = True

    def mentions(self, name: str) -> bool:
        """Whether any of the code that has been read has this name in it."""
        return name in self._known_names

    def _learn(self, names: Iterable[str]) -> None:
        new = {*names} - self._known_names
        self._known_names |= new
        self._mentioned += new

    def _wanted(self, names: NamespaceProgress) -> set[str]:
        """Take the names that have become of interest in a namespace since the last time."""
        wanted, names.wanted = names.wanted, set()
        if names.by_attribute:
            mentioned = {*self._mentioned[names.cursor :]}
            if names.origin is Origin.PACKAGE and isinstance(names.owner, types.ModuleType):
                # Code mentions these for `nn.Module`. A lazy package has a `_modules` of its own,
                # with thousands of names that each call would have to check.
                mentioned.difference_update(torch_private.REGISTRIES)
            wanted |= mentioned
            names.cursor = len(self._mentioned)
            may_read_any_name = self._is_dynamic and names.origin is not Origin.TORCH_OR_STDLIB
            if may_read_any_name and not names.was_listed:
                wanted.update(self._under_any_name(names))
                # More of the user's names count once the user's own code is seen to compute names.
                names.was_listed = names.origin is Origin.PACKAGE
        return wanted - names.considered

    def _under_any_name(self, names: NamespaceProgress) -> Iterable[str]:
        """List what code that computes names may read. In a package, only atoms are listed."""
        if len(names.considered) > len(names.table) and names.considered >= names.table.keys():
            return ()
        is_users = names.origin is Origin.USER
        return [name for name, value in [*names.table.items()] if is_users or is_atom(value)]

    def _consider(self, names: NamespaceProgress) -> None:
        """Decide for each newly wanted name in a namespace whether to watch and follow it."""
        if not (wanted := self._wanted(names)):
            return
        names.considered |= wanted
        special = SPECIAL_METHODS
        if names.origin is not Origin.TORCH_OR_STDLIB:
            special |= _CONSTRUCTION
        wanted = {x for x in wanted if x in special or not x.startswith(("__", "_abc_"))}
        wanted -= outside.patched_names(names.owner)
        for name in sorted(wanted & names.table.keys()):
            value = names.table[name]
            if isinstance(value, types.ModuleType) and _is_submodule(value, names.owner, name):
                wanted.remove(name)  # A submodule appears whenever a process imports it.
                self._enqueue(value, name)
            elif not self._admits(names, name, value):
                wanted.remove(name)
            elif not is_atom(value):
                self._visit_member(names, name, value)
        names.new |= wanted

    def _visit_member(self, names: NamespaceProgress, name: str, value: object) -> None:
        """Queue a value that is in a Python module, a class or a function."""
        self._enqueue(value, name)

    # Functions

    def note_run(self, ran: Code) -> None:
        """Follow what this function can read."""
        origin = origin_of_scope(ran.scope)
        if origin is not Origin.TORCH_OR_STDLIB or is_torch_nn(ran.scope):
            self._read(ran.code, ran.scope, origin)

    def note_import(self) -> None:
        """Look again for the modules that functions import when they run, as one was loaded."""
        for importer in self._importers:
            self._follow_imports(*importer)

    def _follow_imports(self, found: Mentions, scope: Scope) -> None:
        for module in _imported_by(found, scope):
            self._enqueue(module, module.__name__)

    def has_read(self, code: types.CodeType) -> bool:
        return id(code) in self._read_codes

    def _visit_function(self, function: types.FunctionType) -> None:
        """Watch a function if it is known to run, and otherwise keep it until its code is read."""
        # A decorator from torch, such as `no_grad`, leads to the function that it wraps.
        for code in {function.__code__, getattr(inspect.unwrap(function), "__code__", None)}:
            if code is not None and self.has_read(code):
                self._watch_function(function)
            else:
                self._unread.setdefault(id(code), []).append(function)

    def _read(self, code: types.CodeType, scope: Scope, origin: Origin) -> None:
        """Take in the names, globals and imports that a function's code mentions."""
        if self.has_read(code):
            return
        found = mentions(code)
        self._read_codes[id(code)] = code
        self._read_codes.update((id(inner), inner) for inner in _nested(code))
        self._note_mentions(code, found, origin)
        self._read_globals(scope, found.global_names)
        if found.modules:
            self._importers.append((found, scope))
            self._follow_imports(found, scope)
        for each in (code, *_nested(code)):
            for function in self._unread.pop(id(each), ()):
                self._watch_function(function)

    def _note_mentions(self, code: types.CodeType, found: Mentions, origin: Origin) -> None:
        self._learn((*found.names, code.co_name))
        self._is_dynamic |= found.is_dynamic and origin is not Origin.TORCH_OR_STDLIB

    def _read_globals(self, scope: Scope, global_names: frozenset[str]) -> None:
        """Have these globals watched, and the builtins of the same names where they are not set."""
        if (module := module_of(scope)) is not None:
            self._names_of(module).wanted |= global_names
        elif names := self._namespaces.get((holders.Globals, id(scope))):
            names.wanted |= global_names
        else:  # A holder of such globals needs a function that has them, and none is found yet.
            self._ownerless.setdefault(id(scope), set()).update(global_names)
        self._names_of(builtins).wanted |= global_names - scope.keys()

    def _watch_function(self, function: types.FunctionType) -> None:
        """Watch what a function that runs holds itself: its code, defaults and closure."""
        if id(function) in self._watched_functions or _is_torch_or_stdlib_function(function):
            return
        self._watched_functions.add(id(function))
        code = function.__code__
        origin = origin_of(function)
        label = function.__name__
        variables = tuple(name for name in code.co_freevars if name != "__class__")
        if origin is not Origin.TORCH_OR_STDLIB:
            if module_of(scope := function.__globals__) is None:
                names = self._names_of(function, holders.Globals)
                names.wanted |= mentions(code).global_names | self._ownerless.pop(id(scope), set())
            self._add_and_follow(holders.Slots(function, FUNCTION_FIELDS), label)
            if origin is Origin.USER or vars(function).keys() - {"__wrapped__"}:
                self._names_of(function).by_attribute = True
        if variables:
            self._add_and_follow(holders.Closure(function, variables), label, by_key=True)


def is_torch_nn(scope: Scope) -> bool:
    """Whether these are the globals of torch's layers or functions, which scripts often patch."""
    return str(scope.get("__name__")).startswith(("torch.nn.modules.", "torch.nn.functional"))


def name_of(names: NamespaceProgress) -> str:
    """Return a namespace's name, for messages."""
    is_globals = names.holder is holders.Globals
    return str(names.table.get("__name__") if is_globals else names.owner.__name__)


def _is_torch_or_stdlib_function(function: types.FunctionType) -> bool:
    """Whether every process has this very function, and it wraps nobody else's."""
    layers = (x for x in (function, inspect.unwrap(function)) if type(x) is types.FunctionType)
    return is_importable(function) and all(origin_of(x) is Origin.TORCH_OR_STDLIB for x in layers)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code of the functions and classes that are defined inside, at any depth."""
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield inner
            yield from _nested(inner)


def _is_submodule(module: types.ModuleType, owner: object, name: str) -> bool:
    return vars(module).get("__name__") == f"{getattr(owner, '__name__', '')}.{name}"


def _imported_by(found: Mentions, scope: Scope) -> Iterator[types.ModuleType]:
    """Yield the loaded modules that a function imports when it runs."""
    for written in sorted(found.modules):
        try:
            name = importlib.util.resolve_name(written, str(scope.get("__package__") or ""))
        except ImportError:
            continue
        while name:  # `import a.b` gives `a`.
            if isinstance(module := sys.modules.get(name), types.ModuleType):
                yield module
            name = name.rpartition(".")[0]


def fixed_parts(value: Any) -> Iterable[object] | None:
    """Return what an immutable container or a function's wrapper holds. None for other objects."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return value
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if issubclass(kind, types.BuiltinFunctionType):  # Such as `history.append`.
        return () if isinstance(value.__self__, types.ModuleType) else (value.__self__,)
    if issubclass(kind, functools.partial):
        return value.func, *value.args, value.keywords
    if issubclass(kind, staticmethod | classmethod):
        return (value.__func__,)
    if issubclass(kind, property):
        return value.fget, value.fset
    if issubclass(kind, functools.cached_property):
        return (value.func,)
    if triton_kernels.is_kernel(value):
        return (value.fn,)
    return None

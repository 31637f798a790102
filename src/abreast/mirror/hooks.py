"""Decides whether a forward hook of the script's can run on every replica, as model code does.

Such a hook sees the whole batch through the view, and what it stores is committed once. But an
effect outside Python's own objects, such as a line in a log, can be neither rolled back nor kept
from a worker. So the hook's code is read before it runs, with all that it can call. It has to stay
within the script's objects and the modules that only compute.
"""

import builtins
import collections
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.mirror import holders, sendable, single_dispatch
from abreast.mirror.origins import Origin, mentions, origin_of
from abreast.mirror.search import SPECIAL_METHODS, fixed_parts
from abreast.mirror.snapshot import is_atom

MOST_FUNCTIONS = 200
"""A hook that can call more functions than this is not read to the end."""

_ONLY_COMPUTE = {
    *("torch", "numpy", "math", "cmath", "statistics", "random", "numbers", "re", "warnings"),
    *("builtins", "collections", "itertools", "functools", "operator", "contextlib", "copy"),
    *("typing", "types", "abc", "dataclasses", "enum", "weakref", "heapq", "bisect", "thread"),
}
"""Python's and torch's modules that a hook may use, except for the names in `_WRITE_OUTSIDE`."""
_WRITE_OUTSIDE = {
    *("save", "savez", "savez_compressed", "savetxt", "memmap"),
    *("distributed", "tensorboard", "hub", "input", "exec", "eval", "breakpoint", "__import__"),
}
_FILE_METHODS = {"open", "tofile", "write_text", "write_bytes", "touch", "mkdir", "unlink"}
"""The builtins, arrays and paths have these, so any function that mentions one is ruled out."""
_CONSTRUCTORS = frozenset(("__new__", "__init__", "__post_init__"))


class _AttributeTable(NamedTuple):
    """The attributes of an object, a class or a Python module that the hook can reach."""

    values: Mapping[str, object]
    is_in_package: bool
    """Whether they are variables of an installed package."""
    followed: set[str]


class HookSearch:
    """Reads the code of one hook, and of all that it can call.

    Args:
        module: The module that has the hook, and that is its first argument.
        can_copy: Says whether workers get a copy of some values from an installed package.
    """

    def __init__(
        self, hook: object, module: nn.Module, can_copy: Callable[[Iterable[object]], bool]
    ) -> None:
        self.functions: list[types.FunctionType] = []
        self.names: set[str] = {"forward"} if isinstance(hook, nn.Module) else set()
        """All names that those functions mention."""
        self.obstacle: str | None = None
        """What the hook uses that rules the replicas out. None if there is no such thing."""
        self._can_copy = can_copy
        self._pending: list[object] = [hook, module]
        self._seen: dict[int, object] = {}
        self._tables: list[_AttributeTable] = []
        while self._pending and self.obstacle is None:
            self._visit(self._pending.pop())
            if not self._pending:
                self._follow_names()
        if not self.functions and self.obstacle is None:
            self.obstacle = "torch's inner state"

    def _follow_names(self) -> None:
        """Follow each attribute that some function mentions."""
        for values, is_in_package, followed in self._tables:
            for name in sorted((self.names & values.keys()) - followed):
                followed.add(name)
                self._follow_member(name, values[name], is_in_package)

    def _follow_member(self, name: str, value: object, is_in_package: bool) -> None:
        # A package's variable that cannot be copied is not watched. A tensor that the hook stored
        # there would remain one replica's shard.
        is_code = callable(value) or isinstance(value, types.ModuleType | property | classmethod)
        if is_in_package and not is_code and not self._can_copy([value]):
            self.obstacle = f"`{name}`"
        self._pending.append(value)
        if issubclass(type(value), type):  # Only a class that the code names can be called.
            for base in value.__mro__:  # type: ignore[attr-defined]
                self._follow_methods(base, _CONSTRUCTORS)

    def _visit(self, value: object) -> None:
        kind = type(value)
        if is_atom(value) or issubclass(kind, Tensor) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind in weakref.ProxyTypes:  # It would answer `isinstance` for its target.
            self.obstacle = "a weak proxy"
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType | type):
            self._visit_namespace(value)
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif isinstance(value, types.BuiltinFunctionType) and value.__module__:
            self._check_library_member(value.__module__, value.__name__)
        elif (parts := fixed_parts(value)) is not None:
            self._pending += parts
        else:
            self._visit_object(value)

    def _check_library_member(self, module: str, name: str) -> None:
        """Rule the hook out if this member of Python's or torch's may do more than compute."""
        path = module.lstrip("_").split(".")
        if path[0] not in _ONLY_COMPUTE or not _WRITE_OUTSIDE.isdisjoint((*path, name)):
            self.obstacle = f"`{name or module}`"

    def _visit_function(self, function: types.FunctionType) -> None:
        origin = origin_of(function)
        if origin is Origin.TORCH_OR_STDLIB:
            self._visit_torch_or_stdlib_function(function)
            return
        self.functions.append(function)
        found = mentions(function.__code__)
        self.names |= found.names
        held = sendable.held_by(function)
        for value in held:
            self._follow_member(function.__name__, value, is_in_package=False)
        scope = function.__globals__
        named = {name: scope.get(name, vars(builtins).get(name)) for name in found.global_names}
        for name in sorted(named):
            self._follow_member(name, named[name], origin is Origin.PACKAGE)
        imported = self._follow_imports(found.modules)

        risky = _FILE_METHODS
        # A name such as `save` may be torch's or NumPy's only where a Python module is at hand.
        if any(type(each) is types.ModuleType for each in (*named.values(), *imported, *held)):
            risky = risky | (_WRITE_OUTSIDE - vars(builtins).keys())
        if used := sorted(risky & found.names):
            self.obstacle = f"`{used[0]}`"
        elif len(self.functions) > MOST_FUNCTIONS:
            self.obstacle = f"more than {MOST_FUNCTIONS} functions"

    def _visit_torch_or_stdlib_function(self, function: types.FunctionType) -> None:
        """Check a function of Python's or torch's by its name, or follow what it wraps."""
        self._pending.append(vars(function).get("__wrapped__"))  # As from `torch.no_grad()`.
        self._pending.append(single_dispatch.registry_of(function))
        if "__wrapped__" not in vars(function):
            self._check_library_member(str(function.__globals__.get("__name__")), function.__name__)

    def _follow_imports(self, names: frozenset[str]) -> list[types.ModuleType]:
        """Follow the modules that a function imports, and return them."""
        # A module that is not imported yet cannot be read, and neither can a relative import's.
        roots = {name.partition(".")[0] for name in names}
        if unknown := sorted(roots - sys.modules.keys()):
            self.obstacle = f"an import of `{unknown[0] or '.'}`"
        imported = [sys.modules[name] for name in sorted({*names, *roots} & sys.modules.keys())]
        self._pending += imported
        return imported

    def _visit_namespace(self, owner: types.ModuleType | type) -> None:
        origin = origin_of(owner)
        if origin is Origin.TORCH_OR_STDLIB and isinstance(owner, type):
            self._check_library_member(owner.__module__, owner.__name__)
        elif origin is Origin.TORCH_OR_STDLIB:
            self._check_library_member(owner.__name__, "")
        else:
            self._tables.append(_AttributeTable(vars(owner), origin is Origin.PACKAGE, set()))
            if isinstance(owner, type):
                self._pending += owner.__bases__
                self._follow_methods(owner, SPECIAL_METHODS)

    def _follow_methods(self, cls: type, names: frozenset[str]) -> None:
        """Follow methods that Python calls without any code naming them.

        A module that the hook calls is the model's code. A library's container, such as a Hugging
        Face output, is taken for data.
        """
        origin = origin_of(cls)
        is_data = origin is Origin.PACKAGE and issubclass(cls, dict | list | tuple)
        if not (origin is Origin.TORCH_OR_STDLIB or is_data or issubclass(cls, nn.Module)):
            self._pending += [vars(cls)[name] for name in sorted(names & vars(cls).keys())]

    def _visit_object(self, value: object) -> None:
        self._pending.append(type(value))
        if isinstance(value, dict):
            self._pending += dict.values(value)
        elif isinstance(value, list | set | collections.deque):
            self._pending += value
        attributes = getattr(value, "__dict__", {})
        self._pending.append(attributes.get("__wrapped__"))
        tables = [attributes, holders.Slots(value, (*tree.slot_names(type(value)),)).read()]
        if isinstance(value, nn.Module):
            tables += [attributes[name] for name in torch_private.REGISTRIES]
        self._tables += [_AttributeTable(table, False, set()) for table in tables if table]

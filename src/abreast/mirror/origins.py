"""Whose code a function, class or module is, and which names that code mentions."""

import dis
import enum
import functools
import itertools
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from abreast.errors import is_user_file

Scope = dict[str, object]
"""The globals of a function."""


class Origin(enum.Enum):
    """Where code comes from. It decides how the state that the code reads is found and copied."""

    USER = "the script, a notebook, or a file that is not installed"
    PACKAGE = "an installed package, which may well be the user's own"
    TORCH_OR_STDLIB = "Python, torch, abreast and their dependencies: each process has its own"


LIBRARY_BYTES = 3 << 20
"""A package with more source counts as installed, even in a checkout. All of the user's own code
that a model can reach is read before it runs, which for Transformers would take many minutes."""

_TORCH = {"torch", "torchgen", "functorch"}
_DEPENDENCIES = {"triton", "numpy", "sympy", "cloudpickle", "typing_extensions"}

# A module moves to the end of `sys.modules` once it is imported. So those before `site` were
# imported by Python's own start-up, as debuggers are, and each worker sets them up for itself.
_LOADED = [*sys.modules]
_BEFORE_SITE = _LOADED[: _LOADED.index("site")] if "site" in _LOADED else []
_IMPORTED_AT_START_UP = {*_BEFORE_SITE} - {"__main__"}

_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_WRITE_GLOBAL = dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]
_DYNAMIC_ACCESS = {"getattr", "vars", "__dict__", "attrgetter", "globals"}


def origin_of_scope(scope: Mapping[str, object]) -> Origin:
    """Find the origin of the code that has these globals."""
    name = str(scope.get("__name__"))
    path = scope.get("__file__")
    if name == "__main__":
        return Origin.USER
    package = name.partition(".")[0]
    if name in _IMPORTED_AT_START_UP or name.startswith("namedtuple_"):
        return Origin.TORCH_OR_STDLIB
    if package == "abreast" or package in _TORCH or package in _DEPENDENCIES:
        return Origin.TORCH_OR_STDLIB
    if isinstance(path, str) and is_user_file(path):
        return Origin.PACKAGE if _is_in_large_library(path, package) else Origin.USER
    if package in sys.stdlib_module_names:
        return Origin.TORCH_OR_STDLIB
    if path is None and package != name and package in sys.modules:  # Part of an extension.
        return origin_of_scope(vars(sys.modules[package]))
    return Origin.USER if path is None else Origin.PACKAGE


def _is_in_large_library(path: str, package: str) -> bool:
    """Whether a file is part of a package with too much code to be read as the user's own.

    A module that a library has generated has that library's name, but lies elsewhere.
    """
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    is_inside = isinstance(file, str) and path.startswith(os.path.dirname(file) + os.sep)
    return is_inside and _has_much_source(file)


@functools.cache
def _has_much_source(top_level_file: str) -> bool:
    path = Path(top_level_file)
    files = path.parent.rglob("*.py") if path.name == "__init__.py" else ()
    sizes = itertools.accumulate(file.stat().st_size for file in files if file.is_file())
    return any(size > LIBRARY_BYTES for size in sizes)


def origin_of(value: types.FunctionType | type | types.ModuleType) -> Origin:
    """Find the origin of a function, a class or a Python module."""
    if isinstance(value, types.FunctionType):
        return origin_of_scope(value.__globals__)
    if isinstance(value, types.ModuleType):
        return origin_of_scope(vars(value))
    if types.MethodDescriptorType in map(type, vars(value).values()):
        return Origin.TORCH_OR_STDLIB  # The class is from an extension, whatever module it names.
    module = sys.modules.get(value.__module__)
    return Origin.USER if module is None else origin_of_scope(getattr(module, "__dict__", {}))


def package_of(value: object) -> str:
    """Name the top-level package that a class, a function or an instance is from."""
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_importable(value: object) -> bool:
    """Whether this function or class is found under its own name, outside the script."""
    module = getattr(value, "__module__", None)
    found: object = None
    if module is not None and module != "__main__":
        found = sys.modules.get(module)
    for part in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found is value


def module_of(scope: Scope) -> types.ModuleType | None:
    """Find the module that has these globals, if a worker can import it. Else returns None."""
    name = str(scope.get("__name__"))
    module = sys.modules.get(name)
    if module is None or name == "__main__" or getattr(module, "__dict__", None) is not scope:
        return None
    return module if can_be_imported(name) else None


@functools.lru_cache(maxsize=4096)
def _is_found(name: str, search_path: tuple[str, ...]) -> bool:
    """Whether an import would find a module. `search_path` serves only as a key of the cache."""
    parent = sys.modules.get(name.rpartition(".")[0])
    path = getattr(parent, "__path__", None)
    return any(finder.find_spec(name, path) for finder in sys.meta_path)


def can_be_imported(name: str) -> bool:
    """Whether a worker can import a loaded module, unlike one that was generated or run by path."""
    is_users = origin_of(sys.modules[name]) is Origin.USER
    return not is_users or _is_found(name, tuple(sys.path))


class Mentions(NamedTuple):
    """What the source of a function mentions, with the functions that are nested in it."""

    names: frozenset[str]
    """All names, and all strings that could be names."""
    global_names: frozenset[str]
    modules: frozenset[str]
    """The modules that it may import. A relative name starts with its dots."""

    @property
    def is_dynamic(self) -> bool:
        """Whether it may read an attribute or a global under a name that it computes."""
        return not self.names.isdisjoint(_DYNAMIC_ACCESS)


@functools.lru_cache(maxsize=4096)
def mentions(code: types.CodeType) -> Mentions:
    """Read from a function's bytecode which names and modules it mentions."""
    strings = {value for value in code.co_consts if isinstance(value, str)}
    names = {*code.co_names, *filter(str.isidentifier, strings)}
    global_names = {*_global_names(code)}
    modules = {*_imported_modules(code)}
    if not names.isdisjoint(("import_module", "__import__", "modules")):
        modules |= strings  # Any string may be the name of a module to look up.
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            nested = mentions(inner)
            names |= nested.names
            global_names |= nested.global_names
            modules |= nested.modules
    if "globals" in names:
        global_names |= names
    return Mentions(frozenset(names), frozenset(global_names), frozenset(modules))


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Yield the globals that a function uses. `dis` would take most of a walk's time for this."""
    argument = 0
    for opcode, byte in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument |= byte
        if opcode == _LOAD_GLOBAL:
            yield code.co_names[argument >> 1]  # The lowest bit is a flag.
        elif opcode in _WRITE_GLOBAL:
            yield code.co_names[argument]
        argument = argument << 8 if opcode == dis.EXTENDED_ARG else 0


def _imported_modules(code: types.CodeType) -> Iterator[str]:
    """Yield the names in a function's import statements, as far as they may be modules."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            module = "." * level + instruction.argval
            prefix = module if module.endswith(".") else f"{module}."
            yield module
            yield from (prefix + member for member in members or ())

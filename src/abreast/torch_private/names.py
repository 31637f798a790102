"""Finds torch's private names, and keeps track of those that this release of torch lacks.

Any release may drop or rename a private name, and that must not break `import abreast`. So each
name is declared by its dotted path, in one of these ways:

    optional(path, fallback)    The name only saves time. Without it, the fallback does the work.
    required(path)              No call is split without the name. Using it raises AttributeError.
    required_attributes(owner)  The same, for attributes that code reads from an object directly.
    note_missing(error)         The same, for Dynamo's names, which exist only once it is imported.

A name that exists is returned as it is, so calling it costs nothing extra. `checks.probes` reads
`MISSING` before each split, and keeps calls on one device with a warning if it is not empty. Only
the functions that run before that point have to handle the `AttributeError` themselves.
"""

import contextlib
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

DECLARED: dict[str, bool] = {}
"""For the path of each declared name: whether a split call needs it."""
MISSING: list[str] = []
"""The names that a split call needs, and that this release lacks."""
ON_MISSING: list[Callable[[], object]] = []
"""Functions to call whenever `MISSING` grows."""

_ABSENT = object()


def optional(path: str, fallback: object) -> Any:
    """Return the object at a dotted path, or `fallback` if there is none."""
    DECLARED.setdefault(path, False)
    found = _find(path)
    return fallback if found is _ABSENT else found


def required(path: str, if_missing: object = _ABSENT) -> Any:
    """Return the object at a dotted path. If there is none, stop calls from being split.

    Args:
        path: As in "torch._C._storage_id". "torch.nn.Module()._modules" looks at a new instance.
        if_missing: What to return for a missing name that even a call on one device uses.
    """
    DECLARED[path] = True
    found = _find(path)
    if found is not _ABSENT:
        return found
    _add_missing(path)
    return _unusable(path) if if_missing is _ABSENT else if_missing


def required_attributes(owner: str, *names: str) -> None:
    """Stop calls from being split unless the object at this dotted path has all the attributes."""
    for name in names:
        required(f"{owner}.{name}")


def note_missing(error: AttributeError) -> None:
    """Stop calls from being split, since the first use of a private name has raised this error."""
    owner = error.obj if isinstance(error.obj, ModuleType | type) else type(error.obj)
    _add_missing(f"{owner.__name__}.{error.name}")


def _add_missing(path: str) -> None:
    if path not in MISSING:
        MISSING.append(path)
        for callback in ON_MISSING:
            callback()


def _find(path: str) -> object:
    package, *steps = path.split(".")
    found = importlib.import_module(package)
    for step in steps:
        name = step.removesuffix("()")
        if isinstance(found, ModuleType) and not hasattr(found, name):
            with contextlib.suppress(ImportError):  # It may be a submodule that is not loaded yet.
                importlib.import_module(f"{found.__name__}.{name}")
        try:
            found = getattr(found, name) if name == step else getattr(found, name)()
        except AttributeError:
            return _ABSENT
    return found


def _unusable(path: str) -> type:
    """Make what replaces a missing name: a class, so `isinstance` works, that raises if called."""

    def fail(*args: object, **kwargs: object) -> NoReturn:
        raise AttributeError(f"this release of torch has no {path}")

    return type("Missing", (), {"__new__": fail})

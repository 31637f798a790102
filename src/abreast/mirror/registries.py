"""Tables in installed packages that constructors fill. A worker runs no constructor."""

import contextlib
import importlib
import pickle
from collections.abc import Iterable
from typing import Any

Registries = dict[tuple[str, str], bytes]
"""By module and name: the pickled entries."""


def collect(functions: Iterable[Any]) -> Registries:
    """The global dicts that these functions, or the decorators around them, mention."""
    found: Registries = {}
    for function in functions:
        while hasattr(function, "__globals__"):
            for name in function.__code__.co_names:
                key, table = (
                    (function.__globals__["__name__"], name),
                    function.__globals__.get(name),
                )
                if isinstance(table, dict) and key not in found:
                    with contextlib.suppress(Exception):  # If it was needed, the audit says so.
                        found[key] = pickle.dumps(dict(dict.items(table)))
            function = getattr(function, "__wrapped__", None)
    return found


def adopt(registries: Registries) -> None:
    for (module, name), entries in registries.items():
        with contextlib.suppress(Exception):
            dict.update(getattr(importlib.import_module(module), name), pickle.loads(entries))

"""Why a call stays whole."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MOVE_IT_OUT = "Return the per-sample values, and do that step outside the model."


@dataclass(frozen=True)
class Refusal:
    reason: str
    """Completes "the model is not split because ..."."""
    where: str | None = None
    fix: str | None = None
    expected: bool = False
    """Nothing is wrong, as with a batch of one: it is reported, but nobody is warned."""
    parts_too: bool = False
    """The module calls inside it stay whole as well."""
    error: BaseException | None = None
    """What a shard raised. It may be the user's own bug, which only a whole run can tell."""


def definition(function: Callable[..., Any]) -> str | None:
    """File and line of a function, a method or a callable object."""
    for candidate in (function, getattr(function, "func", None), type(function).__call__):
        if code := getattr(inspect.unwrap(candidate) if candidate else None, "__code__", None):
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None

"""Finds out on which module a method was looked up.

abreast intercepts a module's calls with callables in its `__dict__`, so that no class has to
change. Meta-learning libraries and some wrappers copy that dict into another module, a *clone*.
Python does not tell an interceptor which object it was found on, so the interceptor looks at the
code that has called it.
"""

import dis
import functools
from types import CodeType, FrameType

from torch import nn

_LOADS_OF_A_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD")
_LOADS_OF_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")

_paths: dict[tuple[int, int, str], tuple[CodeType, tuple[str, ...]]] = {}
"""Caches `_path_to`. It also holds each code object, whose id could otherwise be used again."""


def clone_in_use(caller: FrameType, name: str, entry: object, owner: object) -> nn.Module | None:
    """Return the module on which the caller has found this interceptor, if that is a clone.

    Args:
        name: The attribute that was looked up.
        entry: The interceptor.
        owner: The module that the interceptor was made for.
    """
    key = id(caller.f_code), caller.f_lasti, name
    if (known := _paths.get(key)) is None:
        known = _paths[key] = caller.f_code, _path_to(name, caller.f_code, caller.f_lasti)
    if not (path := known[1]):
        return None
    variables = caller.f_locals
    found = variables[path[0]] if path[0] in variables else caller.f_globals.get(path[0])
    if len(path) > 1:
        found = functools.reduce(_attribute, path[1:], found)
    if found is owner or not isinstance(found, nn.Module):
        return None
    return found if vars(found).get(name) is entry else None


def _attribute(value: object, name: str) -> object:
    """Look up an attribute or a submodule, without running a property."""
    attributes = getattr(value, "__dict__", {})
    return attributes.get(name, attributes.get("_modules", {}).get(name))


def _path_to(name: str, code: CodeType, offset: int) -> tuple[str, ...]:
    """Read from bytecode on what `name` was last looked up, before an offset.

    For `a.b.name` that is `("a", "b")`. It is empty for any other kind of expression.
    """
    path: tuple[str, ...] = ()
    found: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        value = instruction.argval
        if instruction.opname.startswith(_LOADS_OF_A_VARIABLE):
            path = (value[-1] if isinstance(value, tuple) else value,)
        elif instruction.opname in _LOADS_OF_AN_ATTRIBUTE:
            found = path if value == name else found
            path = (*path, value) if path else ()
        elif instruction.opname != "EXTENDED_ARG":
            path = ()
    return found

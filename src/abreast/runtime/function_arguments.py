"""Functions of the script's among a call's arguments, such as the `mask_mod` of a block mask.

A function is *self-contained* if it assigns to nothing outside itself, and names only constants,
tensors, torch's or Python's own code, and other such functions. A copy is then as good as the
function. The tensors that it captures count as arguments of the call.
"""

import dis
import functools
import types
from collections.abc import Iterable

from torch import Tensor

from abreast.mirror.origins import Origin, is_importable, mentions, origin_of
from abreast.mirror.sendable import held_by
from abreast.mirror.snapshot import is_atom

_REACHES_OUTSIDE = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}


def captured_tensors(function: object) -> list[Tensor] | None:
    """List the tensors that a self-contained function captures, or return None for other values."""
    if type(function) is not types.FunctionType or is_importable(function):
        return None
    tensors: list[Tensor] = []
    pending: list[object] = [function]
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if is_atom(value) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            tensors.append(value)
        elif (parts := _parts_of(value)) is None:
            return None
        else:
            pending += parts
    return tensors


def _parts_of(value: object) -> Iterable[object] | None:
    """Return what is pickled along with a value, or None if a copy of it would not do."""
    if type(value) is tuple:
        return value
    if type(value) is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.BuiltinFunctionType):
        return () if isinstance(value.__self__, types.ModuleType | None) else None
    if not isinstance(value, types.FunctionType | types.ModuleType | type):
        return None
    if isinstance(value, types.ModuleType | type) or is_importable(value):
        return () if origin_of(value) is Origin.TORCH_OR_STDLIB else None
    if _reaches_outside(value.__code__, frozenset(value.__code__.co_freevars)):
        return None
    defaults, keywords, *others = held_by(value)
    names = sorted(mentions(value.__code__).global_names)
    keyword_defaults = keywords.values() if isinstance(keywords, dict) else ()
    return defaults, *keyword_defaults, *others, *map(value.__globals__.get, names)


@functools.lru_cache(maxsize=256)
def _reaches_outside(code: types.CodeType, captured: frozenset[str]) -> bool:
    """Whether code imports, or assigns to a global, an attribute or a `captured` variable."""
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        if name in _REACHES_OUTSIDE:
            return True
        if name in ("STORE_DEREF", "DELETE_DEREF") and argument in captured:
            return True
        if isinstance(argument, types.CodeType) and _reaches_outside(argument, captured):
            return True
    return False

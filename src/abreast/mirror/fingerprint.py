"""A checksum of a holder's contents that is the same in every process with an equal copy.

It covers values, their order, which places hold the same object, and the code of functions.
"""

import enum
import marshal
import types
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from abreast.mirror.holders import Contents, Elements, Sealed, last_items
from abreast.mirror.snapshot import Snapshot, is_atom
from abreast.mirror.walk import Walk

_BUILTIN_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes))
_WITHOUT_SHARING = 2
"""The last version of `marshal` that writes equal values as equal bytes."""


def fingerprints(
    snapshot: Snapshot, holders: Mapping[int, int], walk: Walk | None = None
) -> list[int]:
    """Compute a fingerprint for each of some holders.

    Args:
        holders: By index: how many of the holder's first items have been compared before.
        walk: On home, the walk, which knows what was not sent.
    """
    describer = _Describer(snapshot, walk)
    descriptions = (describer.of_holder(index, skipped) for index, skipped in holders.items())
    return [zlib.crc32(_as_bytes(description)) for description in descriptions]


def _as_bytes(description: object) -> bytes:
    return marshal.dumps(description, _WITHOUT_SHARING)  # type: ignore[arg-type]


class _Describer:
    """Turns values into builtins, with positions in the snapshot in place of identities."""

    def __init__(self, snapshot: Snapshot, walk: Walk | None) -> None:
        self._snapshot = snapshot
        self._walk = walk
        self._tensors = {id(tensor): i for i, tensor in enumerate(snapshot.tensors)}
        self._constants = self if walk is None else _Describer(snapshot, None)
        """Describes the constants in code, which no walk looks at."""

    def of_holder(self, index: int, skipped: int) -> object:
        """Describe a holder's contents, without its first `skipped` items."""
        holder = self._snapshot.holders[index]
        contents = self._snapshot.contents[index]
        if skipped:
            contents = last_items(contents, max(len(contents) - skipped, 0))
        if isinstance(holder, Sealed):
            # Other objects are marked by their pickles, which differ between equal copies.
            is_numeric_array = type(holder.value) is np.ndarray and not holder.value.dtype.hasobject
            return holder.mark() if is_numeric_array else 0
        if isinstance(holder, Elements):
            return sorted(map(_as_bytes, self._all(contents.values())))
        if not holder.named:
            return self._all(contents.values())
        followed: Contents = contents
        if getattr(holder, "followed", None) is not None:
            followed = {k: v for k, v in contents.items() if holder.follows(k) or is_atom(v)}
        return self._all(followed), self._all(followed.values())

    def _all(self, values: Iterable[object]) -> list[object]:
        items = [*values]
        if _BUILTIN_ATOMS.issuperset(map(type, items)):
            return items
        return [*map(self._describe, items)]

    def _describe(self, value: object) -> object:
        """Describe one value. `("object",)` stands for anything that cannot be compared."""
        kind = type(value)
        if kind in _BUILTIN_ATOMS:
            return value
        if issubclass(kind, Tensor):
            i = self._tensors.get(id(value))
            return ("object",) if i is None else ("tensor", i)
        # `typing` caches its aliases, so two equal ones on home may be one object on a worker.
        if kind.__module__ == "typing":
            return ("object",)
        if (index := self._snapshot.watched.get(id(value))) is not None:
            return "holder", index
        if self._walk is not None and self._walk.withholds(value):
            return ("object",)
        if isinstance(value, tuple) and issubclass(kind, tuple):
            return self._all(tuple.__iter__(value))
        if isinstance(value, frozenset) and kind is frozenset:
            return "set", sorted(map(_as_bytes, self._all(value)))
        if isinstance(value, types.CodeType) and kind is types.CodeType:
            return value.co_code, value.co_names, self._constants._all(value.co_consts)
        if issubclass(kind, np.generic):
            return "number", value.tobytes()  # type: ignore[attr-defined]
        if is_atom(value):
            return "atom", str(value)
        if issubclass(kind, types.FunctionType | types.BuiltinFunctionType | type):
            return "named", value.__name__  # type: ignore[attr-defined]
        if issubclass(kind, enum.Enum):
            return "member", value.name  # type: ignore[attr-defined]
        return ("object",)

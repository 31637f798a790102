"""Carries the script's changes to a call's containers and arrays into the replicas' copies.

A hook or a hand-written backward that was given a dict reads it as it is when the backward runs.
"""

import contextlib
import copy
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from abreast import tree
from abreast.mirror.shipping import Withheld
from abreast.runtime.arguments import (
    fingerprint,
    is_the_same_everywhere,
    pickled_around,
    unpickled_around,
)
from abreast.runtime.replica.replica import Replica

T = TypeVar("T")

_REPLACED = "an item of the call's arguments"


class Containers:
    """A record of what the containers, arrays and sets among a call's arguments held at first."""

    def __init__(self, flat: tree.Flat) -> None:
        self._objects = _objects(flat)
        self._contents = tree.Contents(flat)
        self._deque_lengths = _deque_lengths(flat.containers.values())
        self.copies = {
            id(each): copy.copy(each) for each in flat.others if isinstance(each, np.ndarray | set)
        }
        """By id: a copy of each array and set."""

    def changed_arrays(self) -> list[np.ndarray]:
        """Return the old values of the arrays that have changed."""
        olds = (self.copies[id(self._objects[at])] for at in self._changed_copies())
        return [old for old in olds if isinstance(old, np.ndarray)]

    def _changed_copies(self) -> Iterator[int]:
        """Yield the positions of the arrays and sets that differ from their copies."""
        if not self.copies:
            return
        for at, now in enumerate(self._objects):
            if (old := self.copies.get(id(now))) is None:
                continue
            has_changed = now != old if isinstance(old, set) else now.tobytes() != old.tobytes()
            if has_changed:
                yield at

    def changes(self) -> bytes:
        """Pickle the new contents of each object that has changed, for `showing_changes`."""
        now = _deque_lengths(self._objects[: len(self._deque_lengths)])
        resized = (at for at, length in enumerate(now) if length != self._deque_lengths[at])
        positions = sorted({*self._contents.changed(), *resized, *self._changed_copies()})
        if not positions:
            return b""
        known = {id(each): each for each in self._objects}
        contents = [(at, _read(self._objects[at])) for at in positions]
        return pickled_around(
            [(at, _sendable(each, known)) for at, each in contents], self._objects
        )


@contextlib.contextmanager
def showing_changes(replica: Replica, changes: bytes) -> Iterator[None]:
    """Apply changes to a replica's copy of the arguments, for one backward pass."""
    with contextlib.ExitStack() as stack:
        if changes and replica.arguments is not None:
            given = replica.arguments[0]
            objects = _objects(tree.flatten(given))
            for at, contents in unpickled_around(changes, objects):
                stack.callback(_write, objects[at], _read(objects[at]))
                _write(objects[at], contents)
            # The replica checks this fingerprint for changes that its own backward makes.
            stack.callback(setattr, replica, "arguments", replica.arguments)
            replica.arguments = given, fingerprint(given)
        yield


def _objects(flat: tree.Flat) -> list[Any]:
    """List all but the atoms in the arguments, in an order that every copy of them shares."""
    return [*flat.containers.values(), *flat.tensors, *flat.others]


def _deque_lengths(containers: Iterable[object]) -> list[int]:
    """List each deque's length, or 0. The outline does not show that a deque has grown."""
    return [len(each) if isinstance(each, deque) else 0 for each in containers]


def _read(container: Any) -> object:
    """Return a shallow copy of a container's contents, in the form that `_write` takes."""
    if isinstance(container, np.ndarray | set):
        return copy.copy(container)
    if tree.plain_base(type(container)) is not None:
        return tree.fields_of(container)
    return [*container.items()] if isinstance(container, MutableMapping) else [*container]


def _write(container: Any, contents: Any) -> None:
    """Replace a container's contents in place."""
    base: Any = tree.plain_base(type(container))
    if isinstance(container, np.ndarray):
        container[...] = contents
    elif base is not None:
        if issubclass(base, dict | list):
            base.clear(container)
        getattr(container, "__dict__", {}).clear()
        tree.fill(container, contents)
    else:
        container.clear()
        if isinstance(container, MutableSequence):
            container.extend(contents)
        else:
            container.update(contents)


def _sendable(contents: T, known: Mapping[int, object]) -> T:
    """Return the contents with a placeholder for each new tensor or object that stays on home."""

    def or_placeholder(leaf: object) -> object:
        is_value = isinstance(leaf, (*tree.ATOMS, enum.Enum)) or (
            not isinstance(leaf, Tensor) and is_the_same_everywhere(leaf)
        )
        return leaf if is_value else _Absent()

    return tree.replace(contents, or_placeholder, done={**known})


class _Absent:
    """Is unpickled as a `Withheld`, a placeholder that raises on any use."""

    def __reduce__(self) -> tuple[type[Withheld], tuple[str]]:
        return Withheld, (_REPLACED,)

"""Carries the script's changes to a call's containers and arrays into the replicas' copies.

A hook or a hand-written backward that was given a dict reads it as it is when the backward runs.
"""

import contextlib
import copy
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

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

_REPLACED = "an item of the call's arguments"


class Containers:
    """What the containers, arrays and sets among a call's arguments hold now."""

    def __init__(self, flat: tree.Flat) -> None:
        self._objects, self._contents = _objects(flat), tree.Contents(flat)
        self._lengths = _lengths(flat.containers.values())
        self.copies = {
            id(each): copy.copy(each) for each in flat.others if isinstance(each, np.ndarray | set)
        }
        """By id: a copy of each array and set."""

    def changed_arrays(self) -> list[np.ndarray]:
        """The old values of the arrays that have changed since."""
        olds = (self.copies[id(self._objects[at])] for at in self._changed_copies())
        return [old for old in olds if isinstance(old, np.ndarray)]

    def _changed_copies(self) -> Iterator[int]:
        for at, each in enumerate(self._objects if self.copies else ()):
            if (old := self.copies.get(id(each))) is not None and (
                each != old if isinstance(old, set) else each.tobytes() != old.tobytes()
            ):
                yield at

    def changes(self) -> bytes:
        """Pickle the contents of those that have changed, for `showing_changes`."""
        now = _lengths(self._objects[: len(self._lengths)])
        resized = (at for at, length in enumerate(now) if length != self._lengths[at])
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
    """Applies changes to a replica's copy of the arguments, for one backward pass."""
    with contextlib.ExitStack() as stack:
        if changes and replica.arguments is not None:
            given = replica.arguments[0]
            objects = _objects(tree.flatten(given))
            for at, contents in unpickled_around(changes, objects):
                stack.callback(_write, objects[at], _read(objects[at]))
                _write(objects[at], contents)
            # The replica checks that its backward makes no change of its own.
            stack.callback(setattr, replica, "arguments", replica.arguments)
            replica.arguments = given, fingerprint(given)
        yield


def _objects(flat: tree.Flat) -> list[Any]:
    """All that is in the arguments but atoms, in an order that every copy of them shares."""
    return [*flat.containers.values(), *flat.tensors, *flat.others]


def _lengths(containers: Iterable[object]) -> list[int]:
    """A deque that has grown has the same outline as before."""
    return [len(each) if isinstance(each, deque) else 0 for each in containers]


def _read(container: Any) -> Any:
    if isinstance(container, np.ndarray | set):
        return copy.copy(container)
    if tree.plain_base(type(container)) is not None:
        return tree.fields_of(container)
    return [*container.items()] if isinstance(container, MutableMapping) else [*container]


def _write(container: Any, contents: Any) -> None:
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
        is_list = isinstance(container, MutableSequence)
        (container.extend if is_list else container.update)(contents)


def _sendable(contents: Any, known: Mapping[int, object]) -> Any:
    """The contents, with a placeholder for each new tensor or object that stays on home."""

    def or_placeholder(leaf: object) -> object:
        is_value = isinstance(leaf, (*tree.ATOMS, enum.Enum)) or (
            not isinstance(leaf, Tensor) and is_the_same_everywhere(leaf)
        )
        return leaf if is_value else _Absent()

    return tree.replace(contents, or_placeholder, done={**known})


class _Absent:
    """Is unpickled as an object that objects to any use."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (_REPLACED,)

"""Finds changes to the containers and arrays among a call's arguments, and makes them in a copy.

Changes travel both ways. What a forward puts into its copy of a dict goes to the script's dict. And
a hook or a hand-written backward that was given a dict reads it as the script has left it.
"""

import contextlib
import copy
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from torch import Tensor

from abreast import tree
from abreast.failures import Refusal
from abreast.mirror.shipping import Withheld
from abreast.runtime.arguments import (
    Given,
    describe_contents,
    is_the_same_everywhere,
    pickled_around,
    unpickled_around,
)

T = TypeVar("T")

_MUTABLE = (MutableMapping, MutableSequence, set)
_REPLACED = "an item of the call's arguments"
"""What the error of a `Withheld` calls the object that it stands for."""


class Containers:
    """Records what the containers, arrays and sets among a call's arguments held at first."""

    def __init__(self, flat: tree.Flat) -> None:
        self.objects: list[Any] = [*flat.containers.values(), *flat.tensors, *flat.others]
        """The arguments' containers, tensors and other objects, in the same order in every copy."""
        self._contents = tree.Contents(flat)
        self._deque_lengths = _deque_lengths(flat.containers.values())
        self.copies = {
            id(each): copy.copy(each) for each in flat.others if isinstance(each, np.ndarray | set)
        }
        """By id: a copy of each array and set."""

    def changed_arrays(self) -> list[np.ndarray]:
        """Return the old values of the arrays that have changed."""
        olds = (self.copies[id(self.objects[i])] for i in self._changed_copies())
        return [old for old in olds if isinstance(old, np.ndarray)]

    def _changed_copies(self) -> Iterator[int]:
        """Yield the positions of the arrays and sets that differ from their copies."""
        if not self.copies:
            return
        for i, now in enumerate(self.objects):
            if (old := self.copies.get(id(now))) is None:
                continue
            has_changed = now != old if isinstance(old, set) else now.tobytes() != old.tobytes()
            if has_changed:
                yield i

    def _changed(self) -> list[int]:
        """List the positions of all objects that have changed."""
        now = _deque_lengths(self.objects[: len(self._deque_lengths)])
        resized = (i for i, length in enumerate(now) if length != self._deque_lengths[i])
        return sorted({*self._contents.changed(), *resized, *self._changed_copies()})

    def edited(self) -> list[object]:
        """List what a forward has changed. Raises `Refusal` if `write` cannot repeat a change."""
        found = [self.objects[i] for i in self._changed()]
        for each in found:
            if isinstance(each, np.ndarray):
                old = self.copies[id(each)]
                can_write = isinstance(old, np.ndarray) and _form(old) == _form(each)
            else:
                can_write = isinstance(each, _MUTABLE) or tree.plain_base(type(each)) is not None
            if not can_write:
                what = type(each).__name__
                reason = f"it changes a {what} that it was given, in a way that it cannot pass on"
                raise Refusal(reason)
        return found

    def changes(self) -> bytes:
        """Pickle the new contents of each object that has changed, for `showing_changes`."""
        if not (positions := self._changed()):
            return b""
        known = {id(each): each for each in self.objects}
        contents = [(i, _sendable(read(self.objects[i]), known)) for i in positions]
        return pickled_around(contents, self.objects)


class HeldArguments(NamedTuple):
    """A replica's copy of the arguments, kept for backward code that may read it."""

    given: Given
    contents: object
    """From `describe_contents`, when the forward ended."""
    objects: list[Any]
    """The `Containers.objects` that the forward began with."""


class _HasArguments(Protocol):
    arguments: HeldArguments | None


@contextlib.contextmanager
def showing_changes(replica: _HasArguments, changes: bytes) -> Iterator[None]:
    """Apply changes to a replica's copy of the arguments, for one backward pass."""
    with contextlib.ExitStack() as stack:
        if changes and replica.arguments is not None:
            given, _, objects = replica.arguments
            for i, contents in unpickled_around(changes, objects):
                stack.callback(write, objects[i], read(objects[i]))
                write(objects[i], contents)
            # The replica checks the contents for changes that its own backward makes.
            stack.callback(setattr, replica, "arguments", replica.arguments)
            replica.arguments = HeldArguments(given, describe_contents(given), objects)
        yield


def _form(array: np.ndarray) -> object:
    return array.shape, array.dtype


def _deque_lengths(containers: Iterable[object]) -> list[int]:
    """List the length of each deque, and 0 for other containers.

    `tree.Contents` does not notice that a deque has grown.
    """
    return [len(each) if isinstance(each, deque) else 0 for each in containers]


def read(container: Any) -> object:
    """Return a shallow copy of a container's contents, in the form that `write` takes."""
    if isinstance(container, np.ndarray | set):
        return copy.copy(container)
    if tree.plain_base(type(container)) is not None:
        return tree.fields_of(container)
    return [*container.items()] if isinstance(container, MutableMapping) else [*container]


def write(container: Any, contents: Any) -> None:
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
        else:  # A Counter would count the pairs of a list.
            container.update(dict(contents) if isinstance(container, Mapping) else contents)


def _sendable(contents: T, known: Mapping[int, object]) -> T:
    """Return the contents with a placeholder for each new tensor or object that stays on home."""

    def or_placeholder(leaf: object) -> object:
        if isinstance(leaf, (*tree.ATOMS, enum.Enum)):
            return leaf
        if not isinstance(leaf, Tensor) and is_the_same_everywhere(leaf):
            return leaf
        return _Absent()

    return tree.replace(contents, or_placeholder, done={**known})


class _Absent:
    """Is unpickled as a `Withheld`, a placeholder that raises on any use."""

    def __reduce__(self) -> tuple[type[Withheld], tuple[str]]:
        return Withheld, (_REPLACED,)

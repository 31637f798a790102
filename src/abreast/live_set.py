"""A weak set that one thread may read while another adds to it."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class LiveSet(Generic[T]):
    """Objects for as long as they live. Unlike a `WeakSet`, it iterates over a copy, in order."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()

    def add(self, member: T) -> None:
        self._members[id(member)] = member

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def __contains__(self, member: T) -> bool:
        return id(member) in self._members

    def __bool__(self) -> bool:
        return bool(self._members)

    def __iter__(self) -> Iterator[T]:
        return iter([x for each in self._members.valuerefs() if (x := each()) is not None])

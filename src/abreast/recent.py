"""A small cache, for what is kept by shapes or kinds that a script can vary without end."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(OrderedDict[Hashable, T], Generic[T]):
    """A dict of limited size, which drops the entry that was used longest ago.

    Only `get_or_make` counts as a use of an existing entry.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value for a key, which `make` creates if there is none."""
        if key not in self:
            self.put(key, make())
        self.move_to_end(key)
        return self[key]

    def put(self, key: Hashable, value: T) -> None:
        """Store a value, and drop the oldest entry if there are now too many."""
        self[key] = value
        if len(self) > self._size:
            self.popitem(last=False)

"""A small cache, for what is kept by shapes or kinds that a script can vary without end."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(OrderedDict[Hashable, T], Generic[T]):
    """It drops what was used longest ago."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def at(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self:
            self.put(key, make())
        self.move_to_end(key)
        return self[key]

    def put(self, key: Hashable, value: T) -> None:
        self[key] = value
        if len(self) > self._size:
            self.popitem(last=False)

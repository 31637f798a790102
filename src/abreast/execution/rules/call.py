"""One torch call on a shard, as a rule gets it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from abreast.execution.program import Seat
from abreast.execution.rules.link import Link
from abreast.execution.rules.ops import Args, Kwargs, Op


class ShardCall(NamedTuple):
    func: Callable[..., Any]
    op: Op
    args: Args
    kwargs: Kwargs
    path: int
    seat: Seat
    link: Link

    def run(self, **overrides: Any) -> Any:
        return self.func(*self.args, **{**self.kwargs, **overrides})

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["input"]

    def total(self, tensor: Tensor) -> Tensor:
        return self.link.total(self.path, tensor)

    def count(self, own: int) -> int:
        return sum(self.link.counts(self.path, own))

"""Sums across the replicas of a call that autograd can differentiate, to any order.

A value that every replica holds has a gradient of which each replica holds a part. So the backward
of a sum across replicas is again that sum, and the parameters' gradients need no scaling.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

AllGather = Callable[[Any, Tensor, Any], tuple[Tensor, list[Any]]]


class Link:
    """One replica's line to the others. Graphs keep it, and each phase connects it anew."""

    def __init__(self, position: int, size: int) -> None:
        self.position, self.size = position, size
        self.connection: AllGather | None = None

    def all_gather(self, tag: Any, tensor: Tensor, note: Any = None) -> tuple[Tensor, list[Any]]:
        """Not differentiable. Replicas must agree on the tag and on the tensor's form."""
        if self.size == 1:
            return tensor.detach().unsqueeze(0), [note]
        assert self.connection is not None
        return self.connection((tag, tuple(tensor.shape), str(tensor.dtype)), tensor, note)

    def counts(self, tag: Any, count: int) -> list[int]:
        return self.all_gather(tag, torch.empty(0, device="cpu"), count)[1]

    def total(self, tag: Any, tensor: Tensor) -> Tensor:
        return Total.apply(self, tag, tensor)

    def stack(self, tag: Any, tensor: Tensor) -> Tensor:
        """Every replica's tensor along a new first dimension."""
        nothing = torch.zeros_like(tensor)
        rows = [tensor if at == self.position else nothing for at in range(self.size)]
        return self.total(tag, torch.stack(rows))


class Joining(torch.autograd.Function):
    """The base of our own functions, whose backward is known not to call autograd again."""


class Total(Joining):
    @staticmethod
    def forward(ctx: Any, link: Link, tag: Any, tensor: Tensor) -> Tensor:
        ctx.link, ctx.tag = link, tag
        return link.all_gather(tag, tensor)[0].sum(0, dtype=tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.link.total((ctx.tag, "gradient"), gradient)

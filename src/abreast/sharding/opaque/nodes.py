"""What the model's code gets for a tensor's `grad_fn`.

A hook on the real node would see only this replica's part of each gradient. Torch's node classes
are written in C++ and cannot be patched, so the model gets a proxy.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import Refusal
from abreast.sharding.opaque.functions import hook_under
from abreast.sharding.placement import shard_of
from abreast.sharding.view import View


class NodeProxy:
    """Passes for a node of a replica's graph. A pre-hook on it sees one device's gradient.

    Args:
        result: The node's output, if that is known.
    """

    __slots__ = ("_is_known", "_node", "_shard", "_view")

    def __init__(self, view: View, node: Node, result: Tensor | None = None) -> None:
        self._view, self._node = view, node
        self._is_known, self._shard = result is not None, shard_of(result)

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        if not self._is_known or torch_private.output_count(self._node) > 1:
            _refuse()
        view = self._view
        view.collective_steps += 1

        def on_whole(gradient: Tensor | None) -> Tensor | None:
            if (changed := hook((gradient,))) is None:
                return None
            (gradient,) = changed
            return gradient

        on_part = hook_under(view, on_whole, self._shard)
        return self._node.register_prehook(
            lambda given: None if (changed := on_part(*given)) is None else (changed,)
        )

    def register_hook(self, hook: Callable[..., Any]) -> NoReturn:
        """The node's inputs on a replica are not those that it has on one device."""
        _refuse()

    @property
    def next_functions(self) -> tuple[tuple[Any, int], ...]:
        edges = self._node.next_functions
        return tuple((node and NodeProxy(self._view, node), number) for node, number in edges)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __eq__(self, other: object) -> bool:
        return self._node is (other._node if type(other) is NodeProxy else other)

    def __hash__(self) -> int:
        return hash(self._node)

    def __repr__(self) -> str:
        return repr(self._node)

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle an autograd node")


def _refuse() -> NoReturn:
    raise Refusal(
        "it puts a hook on an autograd node, which has other inputs or outputs on a replica",
        user_line(),
        "Put the hook on a tensor, with `Tensor.register_hook`.",
    )

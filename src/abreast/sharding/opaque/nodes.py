"""The proxy that the model's code gets for a tensor's `grad_fn`.

A hook on the real node would see only this replica's part of each gradient. Torch's node classes
are written in C++ and cannot be patched, so the model gets a proxy.
"""

from typing import NoReturn

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import Refusal
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque.functions import hook_under
from abreast.sharding.placement import shard_of
from abreast.sharding.torch_functions import Args, Function


class NodeProxy:
    """Imitates a node of a replica's graph. A pre-hook on it sees one device's gradient.

    Args:
        result: The node's output, if that is known.
    """

    __slots__ = ("_knows_result", "_node", "_shard", "_view")

    def __init__(self, view: ViewCore, node: Node, result: Tensor | None = None) -> None:
        self._view = view
        self._node = node
        self._knows_result = result is not None
        self._shard = shard_of(result)

    def register_prehook(self, hook: Function) -> RemovableHandle:
        if not self._knows_result or torch_private.output_count(self._node) > 1:
            _refuse()
        view = self._view
        view.nonlocal_events += 1

        def on_whole(gradient: Tensor | None) -> Tensor | None:
            if (changed := hook((gradient,))) is None:
                return None
            (gradient,) = changed
            return gradient

        on_part = hook_under(view, on_whole, self._shard)

        def prehook(grad_outputs: Args) -> Args | None:
            changed = on_part(*grad_outputs)
            return None if changed is None else (changed,)

        return self._node.register_prehook(prehook)

    def register_hook(self, hook: Function) -> NoReturn:
        """Refuse the hook, since the node has other inputs on a replica than on one device."""
        _refuse()

    @property
    def next_functions(self) -> tuple[tuple["NodeProxy | None", int], ...]:
        edges = []
        for node, number in self._node.next_functions:
            proxy = None if node is None else NodeProxy(self._view, node)
            edges.append((proxy, number))
        return tuple(edges)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def __getattr__(self, name: str) -> object:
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

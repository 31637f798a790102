"""The autograd graph that one replica keeps between a forward and its backward."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from abreast import torch_private
from abreast.execution.program import Void
from abreast.execution.rules.link import Joining


class Strand(NamedTuple):
    """Results that share work, and the leaves they depend on. Each can be freed on its own."""

    roots: set[int]
    leaves: set[int]


def entwine(strands: Iterable[Strand]) -> list[Strand]:
    """Merge the strands that have a root in common."""
    merged: list[Strand] = []
    for roots, leaves in strands:
        joined = Strand(set(roots), set(leaves))
        for other in [other for other in merged if other.roots & roots]:
            merged.remove(other)
            joined = Strand(joined.roots | other.roots, joined.leaves | other.leaves)
        merged.append(joined)
    return merged


class Graph:
    def __init__(
        self,
        leaves: Sequence[Tensor | None],
        results: Sequence[Tensor | None],
        own_leaves: Sequence[Tensor] = (),
    ) -> None:
        self.leaves, self.own_leaves = leaves, own_leaves
        # Edges, not tensors: a result that nobody keeps is freed, as on one device.
        self.roots: dict[int, GradientEdge] = {}
        self._forms: dict[int, Any] = {}
        self.reenters = False
        """A backward written in Python may run autograd itself, on any of the leaves."""
        for position, result in enumerate(results):
            if result is not None and result.requires_grad:
                self.roots[position] = get_gradient_edge(result)
                self._forms[position] = result.shape, result.dtype, result.device
        self.strands = self._find_strands()

    def seed(self, root: int, gradient: Tensor | None) -> Tensor:
        shape, dtype, device = self._forms[root]
        if gradient is None:
            return torch.zeros((), dtype=dtype, device=device).expand(shape)
        return gradient.to(device)

    def _find_strands(self) -> list[Strand]:
        positions = {id(leaf): at for at, leaf in enumerate(self.leaves) if leaf is not None}
        own = set(map(id, self.own_leaves))
        reached_from: dict[Any, int] = {}
        strands = []
        for root, edge in self.roots.items():
            strand, pending = Strand({root}, set()), [edge.node]
            while pending:
                node: Any = pending.pop()
                if node in reached_from:
                    strand.roots.add(reached_from[node])
                    continue
                edges = node.next_functions
                if not edges and hasattr(node, "variable"):
                    if id(node.variable) in positions:
                        strand.leaves.add(positions[id(node.variable)])
                    elif id(node.variable) not in own:
                        raise Void(
                            "it uses a tensor that needs a gradient and that is neither an "
                            "argument nor kept where a replica can stand in for it",
                            fix="Pass it as an argument, or keep it as an attribute of the module.",
                        )
                    continue
                reached_from[node] = root
                pending += [following for following, _ in edges if following is not None]
                if _may_reenter(node):
                    self.reenters = True
                    strand.leaves.update(
                        at for at in positions.values() if _is_parameter(self.leaves[at])
                    )
            strands.append(strand)
        return entwine(strands)


def _is_parameter(leaf: Tensor | None) -> bool:
    return isinstance(leaf, torch.nn.Parameter)


def _may_reenter(node: Any) -> bool:
    function = torch_private.python_function(node)
    if function is None or issubclass(function, Joining):
        return False
    return function.__name__ != "CompiledFunction"

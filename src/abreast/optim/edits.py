"""The in-place ops of loss scaling and clipping, in a form that workers can repeat."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.optim.remote_tensor import Operator

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
"""`GradScaler`'s op. It also sets its second argument if any value is not finite."""
_ELEMENTWISE = frozenset(
    [
        *("mul_", "div_", "zero_", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_"),
        *("_foreach_mul_", "_foreach_div_", "_foreach_zero_"),
        *("_foreach_clamp_min_", "_foreach_clamp_max_", UNSCALE),
    ]
)


class GradientEdit(NamedTuple):
    """An elementwise op that was applied in place to some tensors, with scalars as its operands."""

    name: str
    overload: str
    indices: Sequence[int]
    """Which tensors of a list it was applied to."""
    args: Sequence[object]
    kwargs: Mapping[str, object]

    @classmethod
    def of(
        cls,
        op: Operator,
        indices: Sequence[int],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> "GradientEdit | None":
        """Describe an op that has these arguments after its first, unless it is no such edit."""
        name, overload = torch_private.aten_name(op)
        if name not in _ELEMENTWISE or not all(map(_is_scalar, (*args, *kwargs.values()))):
            return None
        copies = torch_private.map_tensors(_copied, (args, kwargs))
        return cls(name, overload, indices, *copies)

    def apply(self, tensors: Sequence[Tensor]) -> None:
        """Repeat the edit on another list of tensors."""
        op = getattr(getattr(torch.ops.aten, self.name), self.overload)
        chosen = [tensors[i] for i in self.indices]
        for first in [chosen] if "foreach" in self.name else chosen:
            op(first, *self.args, **self.kwargs)


def _is_scalar(value: object) -> bool:
    if type(value) is Tensor:
        return value.shape in ((), (1,)) and not value.is_sparse
    return value is None or type(value) in (bool, int, float, str)


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value

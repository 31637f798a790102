"""The base of the tensors that the script holds while their values are on the replicas."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private


class WithoutStorage(Tensor):
    """A tensor with no memory of its own. A subclass answers for it in `__torch_dispatch__`."""

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    def __init__(self, *_: object) -> None:
        pass

    def fetched(self) -> Tensor:
        """Return the values as an ordinary tensor with no history. The first call fetches them."""
        raise NotImplementedError

    # Torch's versions of the next methods bypass the subclass's device, and would see "meta".

    def _empty_twin(self) -> Tensor:
        """Make an ordinary tensor with this one's dtype and device."""
        return torch.empty(0, dtype=self.dtype, device=self.device)

    def new(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self._empty_twin().new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._empty_twin().new_tensor(*args, **kwargs)

    def type(self, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._empty_twin().type() if dtype is None else super().type(dtype, *args, **kwargs)

    # Torch's versions of the next methods read memory without the dispatcher, or refuse subclasses.

    def plain(self) -> Tensor:
        """Return an ordinary tensor with the same memory and history."""
        return self.view_as(self)

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.plain().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        plain = self.plain()
        if self.is_leaf:
            plain = plain.detach().requires_grad_(self.requires_grad)
        return copy.deepcopy(plain, memo)  # That keeps `plain` alive, since `memo` has its id.

    def __dlpack__(self, **options: Any) -> object:
        return self.plain().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.plain().numpy(force=force)

    def tolist(self) -> list[object]:
        return self.plain().tolist()

    def apply_(self, function: Callable[..., object]) -> Tensor:
        self.plain().apply_(function)
        return self

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()


def run_on_fetched(
    kind: type[WithoutStorage], op: Any, args: Sequence[Any], kwargs: Mapping[str, object]
) -> Any:
    """Run an aten op on home, with each tensor of the class `kind` replaced by its values.

    The caller has to fetch those first, with autograd switched on again: it is off in
    `__torch_dispatch__`, and a fetch after the loss of a worker replays a pass.
    """
    wrappers: dict[int, WithoutStorage] = {}

    def unwrap(value: object) -> object:
        if not isinstance(value, kind):
            return value
        values = value.fetched()
        wrappers[id(values)] = value
        return values

    plain_args, plain_kwargs = torch_private.map_tensors(unwrap, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], kind):
        torch_private.set_geometry(args[0], plain_args[0])
    # An in-place op has to return the tensor that it was given.
    return wrappers.get(id(result), result)

"""The base of the tensors that the script holds while their values are on the replicas."""

import copy
from collections.abc import Callable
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

    # Torch's versions of the next methods go by the device underneath, which is meta.

    def _empty_twin(self) -> Tensor:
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

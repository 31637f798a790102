"""The base of the tensors that the script holds while their values are on the replicas."""

import copy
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

    def data_ptr(self) -> int:
        return self.plain().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.plain().untyped_storage()

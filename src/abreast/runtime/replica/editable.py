"""The tensor arguments that a forward may edit in place, as SpecAugment masks its input.

Home's replica usually runs on the script's own memory, so a write to an argument could not be
rolled back. The first such write stops the attempt. From then on that argument is *editable*: each
replica edits a private copy of the whole tensor, and the commit copies home's to the script's.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from abreast.failures import Refusal
from abreast.torch_private import storage_key, version

Editable = Mapping[int, tuple[int, ...] | None]
"""By position: the strides of each editable argument, or None if an audit has cut it."""


class EditableInputs:
    """Prepares private copies of some arguments for a forward that edits them.

    Args:
        inputs: All tensor arguments, as leaves. The editable ones have memory of their own.
    """

    def __init__(self, inputs: Sequence[Tensor], editable: Editable) -> None:
        self.tensors = {i: inputs[i] for i in editable}
        self.leaves: dict[int, Tensor] = {}
        """By position: where the gradient of an argument, as it was before any edit, arrives."""
        for i, tensor in self.tensors.items():
            # The strides decide whether `reshape` or `contiguous` copies, and so what a write hits.
            if (strides := editable[i]) is not None and tensor.stride() != strides:
                tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
            if tensor.requires_grad:  # Torch allows no edit of a leaf.
                self.leaves[i] = tensor.detach().requires_grad_()
                tensor.requires_grad_(False).copy_(self.leaves[i])
        self._forms = [*map(_form, self.tensors.values())]
        self._versions = {i: version(x) for i, x in self.tensors.items()}

    def check(self, other_results: Sequence[Tensor]) -> None:
        """Raise `Refusal` unless copying their values is all that the edits amount to."""
        if [*map(_form, self.tensors.values())] != self._forms:
            raise Refusal("it changes the shape or the memory of an argument")
        storages = {*map(storage_key, self.tensors.values())}
        if any(storage_key(x) in storages for x in other_results):
            raise Refusal(
                "it edits an argument in place, and returns or stores a view of it",
                fix="Use a clone of that view.",
            )

    def has_new_version(self, position: int) -> bool:
        """Whether autograd has seen an edit. It sees none through `.data` or NumPy."""
        return version(self.tensors[position]) != self._versions[position]


def _form(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...], torch.dtype]:
    return storage_key(tensor), tensor.shape, tensor.stride(), tensor.dtype

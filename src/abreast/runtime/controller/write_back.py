"""Repeats a forward's edits of its arguments on the script's own tensors and containers.

Replicas edit copies, so an attempt that does not count leaves the script's objects as they were.
"""

from collections import Counter
from collections.abc import Collection, Container, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.failures import Refusal
from abreast.runtime.arguments import Arguments
from abreast.runtime.replica.editable import Editable, EditableInputs
from abreast.torch_private import storage_key


def choose_editable(
    arguments: Arguments, wanted: Collection[int], weight_storages: Container[int]
) -> Editable:
    """Select those of the `wanted` tensor arguments that the forward may edit in a copy.

    That rules out one that shares its memory with another argument or a weight: on one device the
    forward would see its edit in that other tensor too.
    """
    users = Counter(map(storage_key, arguments.tensors))
    return {
        i: x.stride()
        for i, x in enumerate(arguments.tensors)
        if i in wanted
        and users[storage_key(x)] == 1
        and storage_key(x) not in weight_storages
        and _takes_any_edit(x)
    }


def _takes_any_edit(tensor: Tensor) -> bool:
    """Whether one device lets any in-place op write to this tensor, as it does to a copy."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or _may_overlap(tensor):
        return False
    if tensor.is_conj() or tensor.is_neg():
        return False
    if tensor.is_inference():
        return torch.is_inference_mode_enabled()
    base = torch_private.base_of(tensor)
    root = tensor if base is None else base
    has_history = not root.is_leaf
    return not tensor.requires_grad or (has_history and torch.is_grad_enabled())


def _may_overlap(tensor: Tensor) -> bool:
    """Whether two elements may have the same address, as those of an expanded tensor do."""
    extent = 0  # The largest offset that the dimensions with smaller strides reach.
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride <= extent:
                return True
            extent += stride * (size - 1)
    return False


def check_containers(
    edited: Sequence[object], arguments: Arguments, watched: Container[int]
) -> None:
    """Raise `Refusal` if the forward can also reach an edited container in some other way.

    Args:
        edited: The script's containers, arrays and sets, whose copies the forward has changed.
        watched: The ids of the objects in the model's Python state.
    """
    arrays = [each for each in arguments.flat.others if isinstance(each, np.ndarray)]
    for each in edited:
        if id(each) in watched:
            what = type(each).__name__
            raise Refusal(f"it changes a {what} that it was given, and that the model holds too")
        if isinstance(each, np.ndarray) and sum(np.may_share_memory(each, x) for x in arrays) > 1:
            raise Refusal("it changes an array that shares its memory with another argument")


def write_tensors(
    inputs: EditableInputs, tensors: Sequence[Tensor], values: Mapping[int, Tensor]
) -> set[int]:
    """Copy `values` to the script's tensor arguments, by position, where no history is involved.

    Returns the other positions. Those tensors are written when they get their autograd nodes.
    """
    with_history = set()
    for i, whole in values.items():
        if not inputs.has_new_version(i):  # The edit was hidden from autograd, so this one is too.
            tensors[i].data.copy_(whole)
        elif inputs.tensors[i].requires_grad:
            with_history.add(i)
        else:
            tensors[i].copy_(whole)
    return with_history

"""Reproducible dropout masks for *checks*, which are audits and `verify`.

A check compares a split run with a whole one, so both need the same masks. A GPU's kernels do not
promise that, even from the same seed: the mask depends on which kernel is chosen, and so on the
operands' sizes, strides and alignment. So in a check

- plain dropout multiplies by a mask that depends only on an element's index in the whole tensor;
- dropout that is fused into attention or a recurrent layer is switched off.

The view's rules do this in a split call, and `CheckMasks` does it for code that runs whole.
"""

import contextlib
import enum
import functools
import math
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding.torch_functions import Args, Function, Kwargs, functions, is_in_place

_PERIOD = 10_007
"""The length of the pattern that masks repeat. It is prime, so no row's length lines up with it."""
_PLAIN = frozenset(functions("dropout"))
_ATTENTION = {
    **dict.fromkeys(functions("scaled_dot_product_attention"), 4),
    **dict.fromkeys(functions("multi_head_attention_forward"), 10),
}
"""The position of `dropout_p` among each function's arguments."""
_RECURRENT = frozenset(functions("lstm gru rnn_tanh rnn_relu"))


class Masks(enum.Enum):
    """Where dropout's masks come from."""

    KERNEL = "torch's own kernels, as in every call that is not a check"
    SEEDED = "the pattern, from an offset that is drawn from the CPU's generator"
    FIXED = "the pattern, from its start, since other threads may move the CPU's generator"


class _ThreadMasks(threading.local):
    """The masks for the split calls that the current thread starts."""

    masks = Masks.KERNEL


this_thread = _ThreadMasks()


@contextlib.contextmanager
def using(masks: Masks) -> Iterator[None]:
    """Use these masks, on every replica, in the split calls that this thread starts meanwhile."""
    before, this_thread.masks = this_thread.masks, masks
    try:
        yield
    finally:
        this_thread.masks = before


@functools.cache
def _pattern() -> Tensor:
    """Return the fixed uniform numbers that all masks are cut from."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return torch.rand(_PERIOD, generator=generator, dtype=torch.float32, device="cpu")


def drop_probability(args: Args, kwargs: Kwargs) -> float:
    """Return a dropout call's probability of dropping, or 0 if the call draws nothing."""
    training = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
    probability = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
    return probability if training and 0 < probability < 1 else 0


def can_mask(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def kept(masks: Masks, shape: Sequence[int], probability: float, device: torch.device) -> Tensor:
    """Return the mask for a whole tensor of this shape: true where an element is not dropped."""
    offset = int(torch.randint(_PERIOD, (), device="cpu")) if masks is Masks.SEEDED else 0
    period = (_pattern().roll(offset) >= probability).to(device)
    count = math.prod(shape)
    return period.repeat(count // _PERIOD + 1)[:count].view(tuple(shape))


def dropped(tensor: Tensor, mask: Tensor, probability: float, *, in_place: bool) -> Tensor:
    """Apply a mask, and scale the elements that it keeps, as dropout does."""
    scale = 1 / (1 - probability)
    return tensor.mul_(mask).mul_(scale) if in_place else tensor * mask * scale


def without_fused_dropout(func: Function, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Return the arguments of an attention or recurrent op, with a dropout probability of 0."""
    if func in _ATTENTION:
        position, name = _ATTENTION[func], "dropout_p"
    elif func in _RECURRENT:
        is_packed = len(args) > 3 and isinstance(args[3], tuple | list)
        position = 6 if is_packed else 5  # A packed sequence comes with its batch sizes.
        name = "dropout"
    else:
        return args, kwargs
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: 0.0}


class CheckMasks(torch_private.TransparentMode):
    """Gives code that runs whole the masks that the view uses in a check."""

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        if func in _PLAIN and (probability := drop_probability(args, kwargs)):
            tensor = args[0] if args else kwargs["input"]
            if can_mask(tensor):
                mask = kept(this_thread.masks, tensor.shape, probability, tensor.device)
                in_place = is_in_place(func) or bool(kwargs.get("inplace"))
                return dropped(tensor, mask, probability, in_place=in_place)
        args, kwargs = without_fused_dropout(func, args, kwargs)
        return func(*args, **kwargs)

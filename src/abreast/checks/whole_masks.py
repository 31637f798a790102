"""Gives a run on home alone the dropout masks that a split run has in a check."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from abreast import torch_private
from abreast.sharding.masks import CheckMasks


@contextlib.contextmanager
def check_masks(model: nn.Module) -> Iterator[None]:
    """Have the model's dropout use the masks that it has in a split run of a check.

    Any function mode keeps an `nn.TransformerEncoder` in inference from packing its batch, which
    changes its output at padded positions. Such an encoder has no dropout, so it runs
    without the mode that applies the masks.
    """
    encoders = [x for x in model.modules() if isinstance(x, nn.TransformerEncoder)]
    original: Callable[..., Tensor] = nn.TransformerEncoder.forward

    @functools.wraps(original)
    def forward(encoder: nn.TransformerEncoder, *args: object, **kwargs: object) -> Tensor:
        if any(submodule.training for submodule in encoder.modules()):
            return original(encoder, *args, **kwargs)
        with torch_private.without_transparent_modes():
            return original(encoder, *args, **kwargs)

    with contextlib.ExitStack() as stack, CheckMasks():
        if encoders:
            stack.callback(setattr, nn.TransformerEncoder, "forward", original)
            nn.TransformerEncoder.forward = forward  # type: ignore[assignment]
        yield

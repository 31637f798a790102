"""Keeps the zeros that `nn.TransformerEncoder` returns at padded positions.

In inference on a padded batch, one device packs the batch into a nested tensor, and so returns
zeros at the padded positions. Any function mode switches that fast path off, so under the view the
zeros have to be written explicitly.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.sharding.view import View


def zeroing_its_padding(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap the encoder's `forward`, so that it returns what the fast path would."""

    @functools.wraps(original)
    def forward(
        self: nn.TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not _would_pack(self, src):
            return original(self, src, mask, src_key_padding_mask, is_causal)
        given = src_key_padding_mask != 0
        # Packing keeps only each row's length, and so moves all its padding to the right.
        lengths = (~given).sum(1, keepdim=True)
        padding = torch.arange(given.shape[1], device=given.device) >= lengths
        # The settings are changed on a shallow copy, so that the model stays as it is.
        unpacked = object.__new__(type(self))
        vars(unpacked).update(vars(self), use_nested_tensor=False)
        # With `mask_check`, torch packs only a batch whose padding is all on the right.
        if getattr(self, "mask_check", True) and bool((padding != given).any()):
            return original(unpacked, src, None, src_key_padding_mask, is_causal)
        vars(unpacked)["norm"] = None  # The fast path applies the norm after the zeros are in.
        output = original(unpacked, src, None, padding, is_causal)
        output = output.masked_fill(padding[..., None], 0)
        return output if self.norm is None else self.norm(output)

    return forward


def _would_pack(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether torch would pack a right-padded batch, if it were not for the view."""
    first = encoder.layers[0]
    is_only_mode = [*map(type, torch_private.active_modes())] == [View]
    if not (is_only_mode and torch.backends.mha.get_fastpath_enabled()):
        return False
    if not getattr(encoder, "use_nested_tensor", False):
        return False
    if first.training or torch.is_autocast_enabled() or src.dim() != 3:
        return False
    tensors = src, *first.parameters()
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))

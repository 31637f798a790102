"""A hand-written autograd Function whose two passes are Triton kernels."""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit
def _forward(x, y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < count, other=0.0)
    tl.store(y + at, value / (1 + tl.exp(-value)), mask=at < count)


@triton.jit
def _backward(x, given, found, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < count, other=0.0)
    gate = 1 / (1 + tl.exp(-value))
    slope = gate * (1 + value * (1 - gate))
    tl.store(found + at, slope * tl.load(given + at, mask=at < count, other=0.0), mask=at < count)


class TritonSwish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        _forward[(triton.cdiv(x.numel(), BLOCK),)](x, y, x.numel(), BLOCK=BLOCK)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, given):
        (x,) = ctx.saved_tensors
        found = torch.empty_like(x)
        grid = (triton.cdiv(x.numel(), BLOCK),)
        _backward[grid](x, given.contiguous(), found, x.numel(), BLOCK=BLOCK)
        return found


class Swish(torch.nn.Module):
    def forward(self, x):
        return TritonSwish.apply(x)

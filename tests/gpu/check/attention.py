"""`exact_random` gives one GPU's dropout inside each of torch's kernels for attention.

Each kernel draws its masks in a way of its own, and draws them again in its backward.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.gpu.check.results import PRETEND, Skip, check
from tests.gpu.check.twins import compare, need_bfloat16

KERNELS = {
    "flash attention": SDPBackend.FLASH_ATTENTION,
    "memory-efficient attention": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN's attention": SDPBackend.CUDNN_ATTENTION,
    "unfused attention": SDPBackend.MATH,
}
ROWS, HEADS = 8, 2
LENGTH, WIDTH = (8, 16) if PRETEND else (128, 128)
TOLERANCE = 3e-2
"""Other masks move every number by far more."""


class Attention(nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.project, self.is_causal = nn.Linear(WIDTH, 3 * WIDTH, bias=False), is_causal

    def forward(self, x, mask):
        heads = self.project(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(*heads, mask, 0.3, is_causal=self.is_causal)
        return mixed.transpose(1, 2).flatten(2)


def _batch(is_padded):
    x = torch.randn(ROWS, LENGTH, WIDTH).to("cuda", torch.bfloat16).requires_grad_()
    is_token = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, (ROWS, 1, 1, 1))
    return x, is_token.repeat(1, 1, LENGTH, 1).cuda() if is_padded else None


def _script(is_padded, wrap):
    model = wrap(Attention(is_causal=not is_padded).bfloat16(), exact_random=True)
    for _ in range(4):
        x, mask = _batch(is_padded)
        output = model(x, mask)
        grad_output = torch.randn(output.shape).to(output)
        yield output
        yield from torch.autograd.grad(output, (x, model.project.weight), grad_output)
    yield torch.rand(8, device="cuda")  # The generator has moved as far as one GPU's.


def _with_kernel(kernel, is_padded):
    need_bfloat16()
    with sdpa_kernel(kernel):
        model, batch = Attention(not is_padded).to("cuda", torch.bfloat16), _batch(is_padded)
        try:
            first, second = model(*batch), model(*batch)
            first.sum().backward()
        except RuntimeError as error:
            raise Skip(f"one GPU cannot run it ({str(error).splitlines()[0]})") from None
        assert (first - second).norm() > 5 * TOLERANCE * first.norm(), "the masks do not show"
        return compare(partial(_script, is_padded), TOLERANCE)


def with_exact_dropout():
    for name, kernel in KERNELS.items():
        check(f"exact dropout in {name}, causal", _with_kernel, kernel, False)
        if kernel != SDPBackend.FLASH_ATTENTION:  # It takes no mask.
            check(f"exact dropout in {name}, padded", _with_kernel, kernel, True)

"""Decides which weights a collective transport must send again.

A version bump or an optimizer step means "send". But `.data` edits, fused kernels and BatchNorm's
statistics move no version, so for the rest a checksum on the device decides. It is read only at
the vote, when the whole forward pass is queued behind it, so the device never runs dry for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from abreast import torch_private
from abreast.transport.interface import Team, Weight

_COLUMNS = 1021  # A prime, so that swapping rows of a weight moves numbers to other columns.
_optimizer_steps = 0


@dataclass
class _Sent:
    stamp: tuple[int, int] | None = None
    ranks: set[int] = field(default_factory=set)
    checksum: Tensor | None = None
    changes_in_a_row: int = 0
    edited_unseen: int = 0
    """For how many more calls to send it unasked, after an edit that only the checksum saw."""


def _count_step(*_: Any) -> None:
    global _optimizer_steps
    _optimizer_steps += 1


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def optimizer_steps() -> int:
    """How many steps all optimizers have taken since this was first asked."""
    _watch_optimizers()
    return _optimizer_steps


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_COLUMNS,), generator=generator, device="cpu") | 1).to(device)


def checksum(tensor: Tensor) -> Tensor:
    """A sum of the bits that depends on where they are. Integer overflow is part of the plan."""
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    if not len(flat):
        return flat.new_zeros((), dtype=torch.int64)
    raw = flat.view(torch.uint8)
    whole_words = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    words = raw.view(torch.int64) if whole_words else raw
    body = len(words) - len(words) % _COLUMNS
    columns = words[:body].view(-1, _COLUMNS).sum(0)
    columns[: len(words) - body] += words[body:]
    return ((columns ^ (columns >> 29)) * _multipliers(tensor.device)).sum()


def outdated(
    team: Team, weights: Sequence[tuple[Tensor, Weight]]
) -> tuple[list[int], Callable[[], bool]]:
    steps = optimizer_steps()
    send: list[int] = []
    doubted: list[tuple[_Sent, Tensor]] = []
    for position, (tensor, weight) in enumerate(weights):
        sent = weight.record = weight.record or _Sent()
        trained = tensor.requires_grad or (tensor.is_leaf and tensor.grad is not None)
        stamp = torch_private.version(tensor), steps if trained else 0
        changed = stamp != sent.stamp or sent.edited_unseen > 0
        sent.changes_in_a_row = sent.changes_in_a_row + 1 if changed else 0
        sent.edited_unseen = max(sent.edited_unseen - 1, 0)
        if changed or sent.checksum is None or not sent.ranks.issuperset(team):
            send.append(position)
            sent.stamp, sent.ranks = stamp, set(team)
            # What changes before every call needs no checksum: steady training takes none.
            sent.checksum = checksum(tensor) if sent.changes_in_a_row < 3 else None
        else:
            doubted.append((sent, checksum(tensor) != sent.checksum))
    if not doubted:
        return send, lambda: True
    verdicts = _read_later([differs for _, differs in doubted])

    def complete() -> bool:
        edited = [sent for (sent, _), differs in zip(doubted, verdicts(), strict=True) if differs]
        for sent in edited:
            sent.edited_unseen = 50
        return not edited

    return send, complete


def _read_later(flags: list[Tensor]) -> Callable[[], list[bool]]:
    device = next((flag.device for flag in flags if not flag.is_cpu), flags[0].device)
    stacked = torch.stack([flag.to(device, non_blocking=True) for flag in flags])
    if not stacked.is_cuda:
        return stacked.tolist
    on_host = stacked.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(device).record_event()
    return lambda: copied.synchronize() or on_host.tolist()

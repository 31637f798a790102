"""How the cause of a lost worker is classified, and that it survives the trip to the controller."""

import pytest
import torch

from abreast.pool.losses import Cause, LossKind, TrialTransferFailed
from abreast.pool.process import LAST_WORDS
from abreast.transport.groups import LinkBroken


@pytest.mark.parametrize(
    ("classify", "error", "kind"),
    [
        (Cause.of_link, LinkBroken("reset by peer \0 é"), LossKind.LINK),
        (Cause.of_link, torch.OutOfMemoryError("no room"), LossKind.LINK | LossKind.MEMORY),
        (Cause.of_link, TrialTransferFailed("hung"), LossKind.LINK | LossKind.TRIAL_TRANSFER),
        (Cause.of_device, RuntimeError("device-side assert"), LossKind.DEVICE | LossKind.KERNEL),
        (Cause.of_device, RuntimeError("uncorrectable ECC error"), LossKind.DEVICE),
        (
            Cause.of_device,
            RuntimeError("CUDA error: out of memory"),
            LossKind.DEVICE | LossKind.MEMORY,
        ),
    ],
)
def test_a_cause_keeps_its_kind_on_the_way(classify, error, kind):
    cause = classify(error)
    assert cause.kind == kind
    assert LAST_WORDS not in cause.encode()
    assert Cause.decode(cause.encode()) == cause

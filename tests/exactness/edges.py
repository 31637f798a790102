"""What the tests of a call's edges share."""

import torch
from torch import nn

from abreast.pool import signal_handlers

STEPS = range(7)
LATE = 5
"""The first call is audited and regions are trusted from the third, so trouble starts here."""


class Net(nn.Module):
    """Two layers, with the given function as its forward, and any other attributes."""

    def __init__(self, function=None, **attributes):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        if self.function is None:
            return self.b(self.a(*args).tanh())
        return self.function(self, *args)


def deep(h):
    """Enough ops to make the module around it worth running as a region."""
    return h.sin().exp().cos()


def batch(**options):
    return torch.randn(12, 4, **options)


def force_a_replay():
    """Have the replicas' graphs count as lost, as after Ctrl-C. A real loss costs a restart."""
    signal_handlers.interruptions += 1


def outcome(action):
    """What it returns, or the kind of error that it raises."""
    try:
        return action()
    except RuntimeError as error:
        return type(error).__name__

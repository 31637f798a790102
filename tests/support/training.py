"""The model and the loop that most scripts need."""

import torch
from torch import nn


class Net(nn.Module):
    """A model made of a function and its parts, as in `Net(lambda m, x: m.f(x), f=mlp())`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


def train(model, loss_of=None, *, steps=3, optimizer=None):
    """Yield each step's loss. By default `loss_of` calls the model on 13 rows of 4 numbers."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of() if loss_of else score(model(torch.randn(13, 4)))
        loss.backward()
        optimizer.step()
        yield loss


def score(output):
    """A loss in which every position counts differently, so that misplaced rows show."""
    return (output * torch.rand_like(output, memory_format=torch.contiguous_format)).sin().mean()

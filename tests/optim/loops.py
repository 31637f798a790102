"""The model and the pieces of a training loop that the tests of the step have in common."""

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import abreast


def network():
    """Most of its sizes cannot be divided among three replicas, and one weight has one value."""
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.PReLU(), nn.Linear(6, 2))


def loss_of(model, rows=12):
    return model(torch.randn(rows, 5)).square().mean()


def steps_of(run):
    """What the report says of the optimizer, for the first model of a run through abreast."""
    return abreast.report(run.models[0]).to_dict()["optimizer"]


def state_of(optimizer):
    """On the CPU, where the `state_dict` of a sharded optimizer has its tensors."""
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict()["state"])

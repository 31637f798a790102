"""Weights and buffers that move between a forward and its backward, or during a forward."""

import pytest
import torch
from torch import nn

from tests.exactness.edges import LATE, STEPS, Net, batch, outcome


def scaled_through_data(model):
    model.b.weight.data.mul_(2)


def swapped_in_and_out(model):
    kept = [weight.data.clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.data.fill_(0.5)
    with torch.no_grad():
        model(batch())
    for weight, values in zip(model.parameters(), kept, strict=True):
        weight.data.copy_(values)


def rebound_and_back(model):
    kept = [weight.data for weight in model.parameters()]
    for weight in model.parameters():
        weight.data = torch.ones_like(weight)
    with torch.no_grad():
        model(batch())
    for weight, values in zip(model.parameters(), kept, strict=True):
        weight.data = values


def rebound(model):
    model.a.weight.data = model.a.weight.data * 2
    model.b.weight.data = model.b.weight.data * 2


def replaced(model):
    model.b.weight = nn.Parameter(torch.ones(4, 4))


def stepped(model):
    with torch.no_grad():
        model.b.weight.add_(1)


def stepped_where_nothing_was_saved(model):
    with torch.no_grad():
        model.b.bias.add_(1)


def frozen(model):
    model.b.requires_grad_(False)


def buffer_edited_through_data(model):
    model.scale.data.mul_(2)


def buffer_edited(model):
    model.scale.mul_(2)


def buffer_replaced(model):
    model.scale = model.scale * 2
    model(batch())


def statistics_moved(model):
    model.train()(batch() + 3)
    model.eval()


@pytest.mark.parametrize(
    "change",
    [
        scaled_through_data,
        swapped_in_and_out,
        rebound_and_back,
        rebound,
        replaced,
        stepped,
        stepped_where_nothing_was_saved,
        frozen,
        buffer_edited_through_data,
        buffer_edited,
        buffer_replaced,
        statistics_moved,
    ],
    ids=lambda each: each.__name__,
)
def test_a_change_between_forward_and_backward(parity, change):
    def forward(net, x):
        return net.b(net.norm(net.a(x)) * net.scale).tanh()

    @parity
    def script(wrap):
        model = Net(forward, norm=nn.BatchNorm1d(4), scale=nn.Buffer(torch.rand(4)))
        model = wrap(model.eval())
        for step in STEPS:
            model.zero_grad()
            loss = model(x := batch(requires_grad=True)).square().sum()
            if step == LATE:
                change(model)
            if failure := outcome(loss.backward):
                model.zero_grad()  # One device has got part of the way.
            yield loss, failure, x.grad


def resize(net, values):
    net.seen.resize_(values.shape).copy_(values)


def rebind(net, values):
    net.seen.data = values.clone()


def replace(net, values):
    net.seen = values.clone()


@pytest.mark.parametrize("size", [3, 5000], ids=["small", "large"])
@pytest.mark.parametrize("store", [resize, rebind, replace])
def test_a_buffer_that_changes_its_size(parity, store, size):
    def forward(net, x, count):
        h = net.a(x) * net.seen.mean()
        store(net, h.detach().mean(0).repeat(count) + 1)
        return net.b(h) + net.seen.mean()

    @parity(warns="", work="shared")
    def script(wrap):
        model = wrap(Net(forward, seen=nn.Buffer(torch.ones(4 * size))))
        for extra in 0, 0, 0, 0, 2, -1, 0, 0:
            (out := model(batch(), size + extra)).sum().backward()
            yield out


def test_a_forward_that_freezes_a_part(parity):
    def forward(net, x, trains):
        net.a.requires_grad_(trains)
        return net.b(net.a(x).tanh())

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward))
        for trains in True, True, True, True, False, False, True, True:
            model.zero_grad()
            model(batch(), trains).sum().backward()
            yield model.a.weight.requires_grad


def test_a_forward_that_clips_its_weights_late(parity):
    def forward(net, x, clips):
        if clips:
            net.b.weight.data.clamp_(-0.1, 0.1)
            net.a.weight.data = net.a.weight.data / net.a.weight.data.norm()
        return net.b(net.a(x).tanh())

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for step in STEPS:
            (out := model(batch(), int(step >= LATE))).sum().backward()
            yield out


def test_a_saved_buffer_that_a_second_forward_edits(parity):
    def forward(net, x):
        net.scale.data.add_(1)
        return net.a(x) * net.scale

    @parity
    def script(wrap):
        model = wrap(Net(forward, scale=nn.Buffer(torch.ones(4))))
        for _ in STEPS:
            (loss := model(batch()).sum() + model(batch()).sum()).backward()
            yield loss


def test_two_forwards_before_their_backwards_with_spectral_norm(parity):
    @parity
    def script(wrap):
        model = Net()
        nn.utils.spectral_norm(model.a)
        model = wrap(model)
        for _ in STEPS:
            (loss := model(batch()).sum() - model(batch()).square().sum()).backward()
            yield loss


def test_a_weight_that_is_passed_as_an_argument_is_that_weight_inside(parity):
    def forward(net, x, w):
        return (net.a(x) * (2 if w is net.a.weight else 1)) @ w, w

    @parity
    def script(wrap):
        model, other = wrap(Net(forward)), nn.Parameter(torch.randn(4, 4))
        for w in (model.b.weight, model.a.weight, other) * 2:
            out, same = model(batch(), w)
            yield out.square().sum().backward(), same is w, other.grad

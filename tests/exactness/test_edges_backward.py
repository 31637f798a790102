"""Hand-written backwards may do anything, and a call leaves torch's modes as one device would."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.exactness.edges import LATE, STEPS, Net, batch, deep

STRENGTH = 1.0


class Tap(torch.autograd.Function):
    """The identity, with the given function as its backward."""

    @staticmethod
    def forward(ctx, x, function, net):
        ctx.function, ctx.net = function, net
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(ctx.net, gradient), None, None


def clips_by_the_norm(net, gradient):
    return gradient / gradient.norm().clamp(min=net.flag)


def reads_a_flag(net, gradient):
    return gradient * net.flag


def reads_a_global(net, gradient):
    return gradient * STRENGTH


def reads_a_list(net, gradient):
    return gradient * sum(net.flags)


def updates_a_buffer(net, gradient):
    net.average.lerp_(gradient.square().mean(0), 0.5)
    return gradient / net.average.sqrt()


def rebinds_a_buffer(net, gradient):
    net.average.data = net.average + gradient.square().mean(0)
    return gradient / net.average.sqrt()


def updates_a_large_buffer(net, gradient):
    net.large.add_(gradient.sum())
    return gradient


def stores_the_gradient(net, gradient):
    net.stored = gradient
    net.history.append(gradient.norm().item())
    return gradient


def draws(net, gradient):
    return gradient + torch.randn_like(gradient)


def adds_to_a_weights_gradient(net, gradient):
    with torch.enable_grad():
        net.b(gradient.detach()).square().mean().backward()
    return gradient


@pytest.mark.parametrize(
    "backward",
    [
        clips_by_the_norm,
        reads_a_flag,
        reads_a_global,
        reads_a_list,
        updates_a_buffer,
        rebinds_a_buffer,
        updates_a_large_buffer,
        stores_the_gradient,
        draws,
        adds_to_a_weights_gradient,
    ],
    ids=lambda each: each.__name__,
)
@pytest.mark.parametrize("watched", [False, True], ids=["", "watched"])
def test_a_backward_that(parity, backward, watched):
    def forward(net, x):
        h = net.a(x)
        return h, net.b(Tap.apply(h, backward, net).tanh())

    @parity(work="shared")
    def script(wrap):
        state = {"flag": 1.0, "flags": [1.0], "history": []}
        buffers = {"average": nn.Buffer(torch.ones(4)), "large": nn.Buffer(torch.ones(9000))}
        model = wrap(Net(forward, stored=None, **state, **buffers), exact_random=True)
        for step in STEPS:
            globals().update(STRENGTH=1.0)
            h, out = model(batch())
            if step >= LATE:
                model.flag = float(step)
                model.flags.append(2.0)
                globals().update(STRENGTH=3.0)
            if watched:
                h.retain_grad()
            out.square().sum().backward()
            yield model.stored, model.history, h.grad if watched else None, torch.rand(1)


def test_a_hook_stores_a_gradient_that_is_taken_at_a_kept_activation(parity):
    def forward(net, x):
        net.kept = net.a(x)
        net.kept.register_hook(net.gradients.append)
        return net.b(net.kept)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, gradients=[]))
        for _ in range(4):
            yield torch.autograd.grad(model(batch()).square().sum(), model.kept), model.gradients


def test_a_hook_that_fills_a_list_which_was_passed_in(parity):
    def forward(net, x, gradients):
        (h := net.a(x)).register_hook(gradients.append)
        return net.b(h)

    @parity(work="shared", warns="its backward changes a container")
    def script(wrap):
        model = wrap(Net(forward))
        for _ in range(3):
            model(batch(), gradients := []).square().sum().backward()
            yield gradients


class Adjoint(torch.autograd.Function):
    """Euler steps, whose backward runs the field again and differentiates it."""

    @staticmethod
    def forward(ctx, x, field, *weights):
        states = [x]
        for _ in range(3):
            states.append(states[-1] + 0.1 * field(states[-1]).tanh())
        ctx.field, ctx.states = field, states[:-1]
        return states[-1]

    @staticmethod
    def backward(ctx, adjoint):
        weights = [*ctx.field.parameters()]
        totals = [torch.zeros_like(weight) for weight in weights]
        for state in reversed(ctx.states):
            with torch.enable_grad():
                state = state.detach().requires_grad_()
                slope = 0.1 * ctx.field(state).tanh()
            found = torch.autograd.grad(slope, [state, *weights], adjoint)
            adjoint = adjoint + found[0]
            totals = [total + term for total, term in zip(totals, found[1:], strict=True)]
        return adjoint, None, *totals


def fixed_point(net, x):
    """A deep equilibrium layer: a hook solves for the gradient."""
    h = net.a(x)
    with torch.no_grad():
        z = net.b(h).tanh()
    z = (net.b(z) + h).tanh()
    start = z.detach().requires_grad_()
    again = (net.b(start) + h).tanh()

    def solve(gradient):
        found = gradient
        for _ in range(3):
            found = torch.autograd.grad(again, start, found, retain_graph=True)[0] + gradient
        return found

    z.register_hook(solve)
    return z


@pytest.mark.parametrize(
    "forward",
    [lambda net, x: Adjoint.apply(net.a(x), net.b, *net.b.parameters()), fixed_point],
    ids=["adjoint", "fixed_point"],
)
def test_solvers(parity, forward):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward))
        for _ in STEPS:
            model(x := batch(requires_grad=True)).square().sum().backward()
            yield x.grad


def test_a_checkpoint_recomputes_with_the_settings_of_its_backward(parity):
    def forward(net, x):
        return checkpoint(net.part, net.a(x), use_reentrant=True)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, part=Net(lambda net, x: deep(net.a(x)).softmax(net.dim), dim=1)))
        for step in STEPS:
            model.part.dim = 1
            loss = model(batch()).square().sum()
            model.part.dim = int(step < LATE)
            loss.backward()
            yield loss


def test_gradient_caching_meets_the_same_dropout(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 4))))
        for _ in STEPS:
            x, state = batch(), torch.get_rng_state()
            with torch.no_grad():
                first = model(x)
            torch.set_rng_state(state)
            (second := model(x)).sum().backward()
            model.zero_grad()
            yield torch.equal(first, second)


@pytest.mark.parametrize("switch", ["grad", "autocast", "dtype"])
def test_a_forward_that_flips_a_switch_for_good(parity, switch):
    def forward(net, x, flips):
        out = net.a(x)
        if flips and switch == "grad":
            torch.set_grad_enabled(False)
        if flips and switch == "autocast":
            torch.set_autocast_enabled("cpu", True)
        if flips and switch == "dtype":
            torch.set_default_dtype(torch.float64)
        return out * torch.ones(4)

    @parity(dtype=torch.float32, tolerance=1e-5, work="shared", warns="")
    def script(wrap):
        model = wrap(Net(forward))
        for flips in 1, 0, 0, 1, 0:
            try:
                out = model(batch(), flips)
                left = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.ones(1)
            finally:
                torch.set_grad_enabled(True)
                torch.set_autocast_enabled("cpu", False)
                torch.set_default_dtype(torch.float32)
            yield out, left


def test_generate_leaves_autograd_on(parity):
    class Decoder(Net):
        @torch.no_grad()
        def generate(self, x):
            return self(self(x))

    @parity
    def script(wrap):
        model = wrap(Decoder())
        for _ in range(3):
            yield model.generate(batch()), torch.is_grad_enabled()


def normalised(given):
    return (given[0] / given[0].norm(),)


NODE_HOOKS = {
    "on a shard": (lambda h: h.grad_fn.register_prehook(normalised), None),
    "after the node": (lambda h: h.grad_fn.register_hook(lambda g, _: normalised(g)), "a hook on"),
    "on an earlier node": (
        lambda h: h.grad_fn.next_functions[0][0].register_prehook(normalised),
        "a hook on",
    ),
}


@pytest.mark.parametrize("name", NODE_HOOKS)
def test_a_hook_on_a_node_that_starts_late(parity, name):
    register, warns = NODE_HOOKS[name]

    def forward(net, x):
        h = net.a(x).tanh()
        mean = h.mean(0)
        if net.hooked:
            register(h), register(mean) if name == "on a shard" else None
        return net.b(h * mean)

    @parity(warns=warns, work="shared" if warns else "once")
    def script(wrap):
        model = wrap(Net(forward))
        for step in STEPS:
            model.hooked = step >= LATE
            yield model(batch()).square().sum().backward()


def reentrant(layer, h):
    return checkpoint(lambda h: layer(h).tanh(), h, use_reentrant=True)


CHECKPOINTED = {
    "once": lambda net, x: reentrant(net.b, net.a(x)),
    "twice": lambda net, x: reentrant(net.b, reentrant(net.b, net.a(x))),
    "inside and outside": lambda net, x: reentrant(net.a, net.b(net.a(x))),
    "nested": lambda net, x: reentrant(lambda h: reentrant(net.b, net.b(h)), net.a(x)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTED)
def test_a_weights_hooks_fire_for_each_reentrant_checkpoint(parity, name):
    @parity
    def script(wrap):
        model = wrap(Net(CHECKPOINTED[name]))
        seen = [[] for _ in model.parameters()]
        for weight, calls in zip(model.parameters(), seen, strict=True):
            weight.register_hook(lambda g, calls=calls: calls.append(g.clone()) or g.clamp(-1, 1))
            weight.register_post_accumulate_grad_hook(lambda _, calls=calls: calls.append("stored"))
        for _ in range(3):
            yield (model(batch()) + model(batch())).square().sum().backward(), seen


def test_the_hooks_of_an_unused_weight_do_not_fire(parity):
    @parity
    def script(wrap):
        model, seen = wrap(Net(lambda net, x: net.a(x))), []
        for weight in model.a.bias, model.b.bias:
            weight.register_hook(seen.append)
            weight.register_post_accumulate_grad_hook(lambda _: seen.append("stored"))
        hooks = [*model.b.bias._backward_hooks.values()]
        for _ in range(3):
            (model(batch()) + model(batch())).sum().backward()
            yield seen, hooks == [*model.b.bias._backward_hooks.values()]

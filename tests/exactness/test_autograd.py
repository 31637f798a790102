"""A split call is one differentiable operation."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abreast.transport import buckets
from tests.support.training import Net, mlp, score, train


def test_any_batch_size(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(mlp())
        for rows in (1, 7, 2, 0, 3, 40, 1, 13):
            yield from train(model, lambda n=rows: model(torch.randn(n, 4)).sin().sum(), steps=1)


def test_optimizers_made_before_and_after_with_groups(parity):
    @parity
    def script(wrap):
        model = nn.Sequential(mlp(4, 4), mlp())
        early = torch.optim.AdamW([{"params": model[0].parameters(), "lr": 0.1}])
        late = torch.optim.SGD(wrap(model)[1].parameters(), lr=0.3, momentum=0.9)
        for loss in train(model, optimizer=early):
            late.step()
            late.zero_grad()
            yield loss


def test_accumulation_a_retained_graph_and_clipping(parity):
    @parity
    def script(wrap):
        model = wrap(mlp())
        for _ in range(2):
            first, second = model(torch.randn(13, 4)), model(torch.randn(7, 4))
            score(first).backward(retain_graph=True)
            (score(second) + score(first)).backward()
            yield nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def test_a_second_backward_raises_as_on_one_device(parity):
    @parity
    def script(wrap):
        model = wrap(mlp())
        for _ in range(2):
            output = model(torch.randn(13, 4))
            output.sum().backward()
            with pytest.raises(RuntimeError, match="second time"):
                output.sum().backward()
            yield output


def test_gradients_of_inputs_leave_the_weights_alone(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, table: m.f(x) @ table, f=mlp()))
        for _ in range(2):
            x, table = torch.randn(13, 4).requires_grad_(), torch.randn(3, 2).requires_grad_()
            yield torch.autograd.grad(score(model(x, table)), [x, table])
            score(model(x, table)).backward(inputs=[x, model.f[0].bias])
            yield x.grad, table.grad


def test_third_derivatives(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: (m.f(x) - x.square().mean()).tanh() * 9, f=mlp()))
        for _ in range(2):
            x = torch.randn(13, 4, requires_grad=True)
            value = score(model(x))
            for _ in range(2):
                value = value + score(torch.autograd.grad(value, x, create_graph=True)[0])
            value.backward()
            yield value, x.grad


def test_a_gan_with_a_gradient_penalty(parity):
    @parity
    def script(wrap):
        generator, critic = wrap(mlp(2, 4)), wrap(mlp(4, 1))

        def loss():
            fake = generator(torch.randn(13, 2))
            verdict = critic(fake)
            (slope,) = torch.autograd.grad(verdict.sum(), fake, create_graph=True)
            return verdict.mean() - critic(torch.randn(9, 4)).mean() + slope.norm(dim=1).var()

        yield from train(nn.ModuleList([generator, critic]), loss)


def test_a_hessian_vector_product_of_a_joined_loss(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, y: F.cross_entropy(m.f(x), y), f=mlp()))
        weights = list(model.parameters())
        for _ in range(2):
            loss = model(torch.randn(13, 4), torch.randint(3, (13,)))
            slopes = torch.autograd.grad(loss, weights, create_graph=True)
            yield torch.autograd.grad(sum(map(score, slopes)), weights)


def test_a_forward_that_differentiates(parity):
    def forces(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(m.f(x).sum(), x, create_graph=True)[0]

    @parity
    def script(wrap):
        yield from train(wrap(Net(forces, f=mlp())))


def test_unused_frozen_and_tied_parameters(parity):
    @parity
    def script(wrap):
        parts = {name: nn.Linear(4, 4) for name in ("f", "tied", "frozen", "unused", "dropped")}
        model = Net(lambda m, x: (m.tied(m.frozen(m.f(x))), m.dropped(x)), **parts)
        model.tied.weight = model.f.weight
        model.frozen.requires_grad_(False)
        wrap(model)
        yield from train(model, lambda: score(model(torch.randn(13, 4))[0]))


def test_sparse_gradients(parity):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(nn.Embedding(20, 4, sparse=True), mlp()))
        yield from train(model, lambda: score(model(torch.randint(20, (13, 2)))))


def test_complex_numbers(parity):
    @parity
    def script(wrap):
        model = wrap(nn.Linear(4, 3, dtype=torch.complex128))
        x = torch.randn(13, 4, dtype=torch.complex128)
        yield from train(model, lambda: score(model(x.conj()).abs()))


def test_strided_inputs_and_channels_last(parity):
    @parity
    def script(wrap):
        model = nn.Sequential(nn.Linear(6, 6), nn.Conv2d(2, 3, 3))
        wrap(model.to(memory_format=torch.channels_last))
        x = torch.randn(6, 2, 26, 6).permute(2, 1, 0, 3)[::2]
        yield from train(model, lambda: score(model(x)))
        yield model(x).stride(), model[1].weight.grad.stride()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_before_and_between_steps(parity, mode):
    @parity
    def script(wrap):
        model = wrap(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
        for _ in range(2):
            with mode():
                output = model.eval()(torch.randn(13, 4))
            yield output, output.is_inference()
            yield from train(model.train(), steps=1)


def test_autocast_and_the_gradient_scaler(parity, setup):
    @parity(dtype=torch.float32, tolerance=0.03)
    def script(wrap):
        model, kind = wrap(mlp()), setup.home.type
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(kind)
        for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
            optimizer.zero_grad()
            with torch.autocast(kind, dtype):
                output = model(torch.randn(13, 4))
            scaler.scale(score(output.float())).backward()
            scaler.step(optimizer)
            scaler.update()
            yield output, scaler.get_scale()


def test_an_output_changed_in_place(parity):
    @parity
    def script(wrap):
        model = wrap(mlp())
        yield from train(model, lambda: score(model(torch.randn(13, 4)).mul_(3).relu_()))


def test_hooks_on_weights_fire_once_with_the_whole_gradient(parity):
    @parity
    def script(wrap):
        model, seen = wrap(mlp()), []
        model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        model[2].bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for _ in train(model):
            yield sorted(seen, key=torch.Tensor.dim)


def test_a_parameter_that_a_closure_holds(parity):
    @parity
    def script(wrap):
        gain = nn.Parameter(torch.randn(3))
        model = wrap(Net(lambda m, x: m.f(x) * gain, f=mlp()))
        for _ in train(model, optimizer=torch.optim.SGD([gain, *model.parameters()], 0.1)):
            yield gain, gain.grad


def test_backward_frees_the_activations(parity):
    hidden = []

    def forward(m, x):
        h = m.f(x).tanh()
        hidden[:] = [weakref.ref(h)]
        return m.g(h)

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(4, 4), g=mlp()))
        for _ in range(2):
            loss = score(model(torch.randn(13, 4)))
            held = hidden[0]() is not None
            loss.backward()
            yield held, hidden[0]() is None


def test_parts_and_methods_that_hold_the_loop(parity):
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(), mlp(3, 4)

        def fit(self):
            yield from train(self, lambda: score(self.decoder(self.encoder(torch.randn(13, 4)))))

    @parity
    def script(wrap):
        model = wrap(Trainer())
        yield from model.fit()
        yield model.encoder(torch.randn(9, 4))


def test_a_named_method_is_split_as_a_whole(parity):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.f, self.g = mlp(4, 4), mlp()

        def encode(self, x, *, scale):
            return self.g(self.f(x) * scale)

    @parity
    def script(wrap):
        model = wrap(Encoder(), methods=["encode"])
        yield from train(model, lambda: score(model.encode(torch.randn(13, 4), scale=2)))

    assert script.split_calls == {"Encoder.encode"}


def test_large_gradients_that_share_memory_are_summed_apart(parity, monkeypatch):
    # Each weight gets a bucket of its own, and autograd gives both a view of one gradient.
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 64)

    def forward(net, x):
        return net.f(x) @ (net.a.view(16, 16) + net.b.view(16, 16))

    @parity
    def script(wrap):
        a, b = (nn.Parameter(torch.randn(256)) for _ in range(2))
        yield from train(wrap(Net(forward, f=nn.Linear(4, 16), a=a, b=b)), steps=5)

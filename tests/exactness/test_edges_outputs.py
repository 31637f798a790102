"""Outputs keep their links to each other, and are the tensors that one device returns."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import grad

import abreast
from tests.exactness.edges import STEPS, Net, batch, outcome


def cases(*functions):
    return pytest.mark.parametrize("case", functions, ids=lambda each: each.__name__)


def chain(net, x):
    features = net.a(x).tanh()
    logits = net.b(features)
    return features, logits, logits.square().mean()


def one_by_another(x, features, logits, loss):
    return grad(loss, [logits, features, x], retain_graph=True), grad(logits.sum(), features)


def retained(x, features, logits, loss):
    features.retain_grad(), logits.retain_grad()
    (loss + features.sin().sum()).backward()
    return features.grad, logits.grad


def hooks_that_change_gradients(x, features, logits, loss):
    features.register_hook(lambda g: g / g.norm())
    logits.register_hook(lambda g: g.clamp(-0.01, 0.01))
    (loss + logits.sum() / 100 + features.sum()).backward()


def path_length_penalty(x, features, logits, loss):
    (slope,) = grad((logits.tanh() * batch()).sum(), features, create_graph=True)
    (loss + (slope.norm(dim=1) - 1).square().mean()).backward()
    return slope


def penalty_on_the_loss(x, features, logits, loss):
    slopes = grad(loss, [features, logits, x], create_graph=True)
    sum(each.square().sum() for each in slopes).backward()
    return slopes


def penalty_with_a_hook(x, features, logits, loss):
    features.register_hook(lambda g: 2 * g)
    (slope,) = grad(loss, x, create_graph=True)
    (loss + slope.square().sum()).backward()


def second_derivative_at_a_link(x, features, logits, loss):
    (slope,) = grad(loss, features, create_graph=True)
    return grad(slope.square().sum(), [features, logits], allow_unused=True)


def second_derivative_at_an_earlier_output(x, features, logits, loss):
    (slope,) = grad(loss, x, create_graph=True)
    return grad(slope.square().sum(), features)


def backward_to_chosen_inputs(x, features, logits, loss):
    loss.backward(inputs=[features], retain_graph=True)
    loss.backward(inputs=[logits, x])
    return features.grad, logits.grad


def hook_after_an_edit(x, features, logits, loss):
    logits.register_hook(lambda g: g * 3)
    logits.add_(1).register_hook(lambda g: g * 5)
    logits.sum().backward()


def not_downstream(x, features, logits, loss):
    return grad(features.sum(), [logits, x], allow_unused=True)


def twice(x, features, logits, loss):
    features.retain_grad()
    logits.sum().backward(retain_graph=True)
    loss.backward()
    return features.grad


@cases(
    one_by_another,
    retained,
    hooks_that_change_gradients,
    path_length_penalty,
    penalty_on_the_loss,
    penalty_with_a_hook,
    second_derivative_at_a_link,
    second_derivative_at_an_earlier_output,
    backward_to_chosen_inputs,
    hook_after_an_edit,
    not_downstream,
    twice,
)
def test_links(parity, case):
    @parity
    def script(wrap):
        model = wrap(Net(chain))
        for _ in range(4):
            x = batch(requires_grad=True)
            yield case(x, *model(x)), x.grad


def test_an_input_that_is_edited_before_the_backward_raises(parity):
    @parity
    def script(wrap):
        model = wrap(Net())
        for _ in STEPS:
            loss = model(x := batch()).sum()
            x.mul_(2)
            failure = outcome(loss.backward)
            model.zero_grad()
            yield failure


def test_links_in_a_diamond(parity):
    def forward(net, x):
        stem = net.a(x)
        left, right = stem.sin(), net.b(stem)
        return right, left * right, stem, left, stem.mean(0), (left * right).sum()

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for step in range(6):
            outputs = model(batch())
            outputs[step].register_hook(lambda g: g * 3)
            outputs[step - 2].register_hook(lambda g: g.flip(0) if g.dim() else g)
            outputs[step - 3].retain_grad()
            sum(x.cos().sum() for x in outputs).backward()
            yield outputs[step - 3].grad


@pytest.mark.parametrize("of", ["an output", "a weight"])
def test_a_link_through_a_returned_view(parity, of):
    def forward(net, x):
        h = net.a(x)
        view = h[:, 0] if of == "an output" else net.b.weight.t()[0]
        return h, view, net.b(h[:, 1] * view)

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for _ in range(4):
            h, view, logits = model(torch.randn(12, 2, 4))
            view.register_hook(lambda g: g / g.norm())
            h.retain_grad()
            (logits.square().sum() + view.sum()).backward()
            with torch.no_grad():
                view.mul_(2)
            yield h, h.grad


def test_an_activation_kept_on_the_module(parity):
    def forward(net, x):
        net.kept = net.a(x).tanh()
        return net.b(net.kept)

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for _ in STEPS:
            yield grad(model(batch()).square().sum(), model.kept)


def test_links_that_nobody_watches_move_no_bytes(parity):
    def script(wrap):
        model, costs = wrap(Net(chain)), []
        for watched in False, False, True, False:
            features, _, loss = model(torch.randn(12, 500, 4))
            if watched:
                features.retain_grad()
            before = parity.bytes_moved(model)
            loss.backward()
            costs.append(parity.bytes_moved(model) - before)
            yield loss
        if parity.is_split(model):
            assert costs[3] < features.nbytes / 10 < costs[2]

    parity(script)


def test_independent_outputs_are_differentiated_one_after_the_other(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x, y: (net.a(x).tanh(), net.b(y).tanh())))
        for _ in STEPS:
            x, y = batch(requires_grad=True), batch(requires_grad=True)
            one, other = model(x.exp(), y.exp())
            one.sum().backward()
            early = y.grad
            other.sum().backward()
            yield x.grad, early, y.grad


def test_two_heads_on_one_input_are_differentiated_one_after_the_other(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x: (net.a(x).tanh(), net.b(x).tanh())))
        for _ in STEPS:
            one, other = model(batch())
            one.sum().backward()
            other.sum().backward()
            yield one


def test_an_unused_item_gets_no_gradient_and_its_nan_reaches_nothing(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x: [net.a(x), (net.b(x) * 0).sqrt()]))
        for _ in STEPS:
            x = batch(requires_grad=True)
            model(x)[0].sum().backward()
            yield x.grad


def test_identities_and_strides(parity):
    def forward(net, x):
        h = net.a(x)
        return (
            x,
            net.a.weight,
            h,
            h,
            h.t(),
            h[:, ::2],
            h.t().contiguous().t(),
            h[:, :1].expand(-1, 3),
        )

    @parity
    def script(wrap):
        model = wrap(Net(forward))
        for _ in STEPS:
            out = model(x := batch())
            same = out[0] is x, out[1] is model.a.weight, out[2] is out[3]
            yield same, out, [each.stride() for each in out]


VIEWS = {
    "of_an_argument": lambda net, x: (net.a(x), x[2:, 1:], x),
    "of_a_part_of_an_argument": lambda net, x: (net.a(x), x[:, 1:], x),
    "of_a_weight": lambda net, x: (net.a(x), net.a.weight.t()[1:], net.a.weight),
    "columns": lambda net, x: (h := net.a(x), h[:, 1:3], h),
    "a_row": lambda net, x: (h := net.a(x), h[7], h),
    "flat": lambda net, x: (h := net.a(x), h.view(-1), h),
    "transposed": lambda net, x: (h := net.a(x), h.t(), h),
    "detached": lambda net, x: (h := net.a(x), h.detach(), h),
    "first_token": lambda net, x: (h := net.a(x.view(6, 2, 4)), h[:, 0], h),
    "base_comes_last": lambda net, x: ((h := net.a(x)).view(12, 2, 2), h),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_to_a_returned_view_reaches_its_base(parity, name):
    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(VIEWS[name]))
        for _ in range(4):
            *_, view, base = model(x := batch())
            if base.requires_grad:
                (view.sin().sum() + base.square().sum()).backward()
            with torch.no_grad():
                view.mul_(2)
            yield x, view, base


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def with_a_loss(net, x):
    logits = net.a(x)
    return logits.square().mean(), logits


def under_autocast(logits, other):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.matmul(logits, torch.ones(4, 2)).dtype, logits.softmax(-1).dtype


def in_a_function(logits, other):
    Cube.apply(logits).mean().backward()


def reshaped_in_place(logits, other):
    logits = logits.detach()
    return logits.unsqueeze_(0).transpose_(1, 2).shape, logits.stride(), logits[0, 5]


def edited_through_a_view(logits, other):
    logits[:, 0].zero_()
    logits.sin().mean().backward()
    return logits[:, :2]


def edited_through_data(logits, other):
    logits.data[:, 0] = 1
    return logits[:, :2], logits.data.sum()


def passed_on(logits, other):
    other(logits).mean().backward()


def saved(logits, other):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))[0], copy.deepcopy(logits.detach())[0]


def exported(logits, other):
    values = logits.detach()
    return values.numpy().sum().item(), torch.from_dlpack(values)[0], nn.Parameter(values)[0]


def as_a_gradient(logits, other):
    weight = torch.ones(logits.shape, requires_grad=True)
    (weight * 2).backward(logits.detach())
    return weight.grad[:, 0], torch.tensor(logits.tolist()[0][:2]), torch.as_tensor(logits)[0, 0]


@cases(
    under_autocast,
    in_a_function,
    reshaped_in_place,
    edited_through_a_view,
    edited_through_data,
    passed_on,
    saved,
    exported,
    as_a_gradient,
)
def test_a_large_output_that_stays_on_its_replicas(parity, case):
    @parity(dtype=torch.float32, tolerance=1e-4, work="shared")
    def script(wrap):
        model, other = wrap(Net(with_a_loss)), wrap(Net())
        loss, logits = model(torch.randn(12, 6000, 4))
        assert (type(logits) is not torch.Tensor) == parity.is_split(model)
        yield loss, case(logits, other)


OVERLAPS = {
    "columns without their base": lambda h: (h[:, :3], h[:, 1:]),
    "some rows": lambda h: (h, h[3:9]),
    "every other row": lambda h: (h[::2], h[:, 0]),
    "the workers' rows": lambda h: (h, h[6:, 1:]),
    "the first row": lambda h: (h, h[:1]),
    "the last row": lambda h: (h, h[-1:]),
    "a row and a column": lambda h: (h[7], h[:, 1]),
    "an expanded column": lambda h: (h[:, :2], h[:, :1].expand(-1, 3)),
    "time first": lambda h: ((t := torch.stack([h, 2 * h, 3 * h]))[:2], t[1:, :, 1:]),
    "another dtype": lambda h: (f := h.float(), f.view(torch.int32)),
    "a narrower dtype": lambda h: ((f := h.float().double())[:, 1:], f.view(torch.int16)[:, 2:8]),
    "some rows in another dtype": lambda h: (f := h.float().double(), f.view(torch.int64)[3:9]),
    "a real part": lambda h: ((z := torch.complex(h, 2 * h)), z.real),
    "apart": lambda h: (*h.chunk(2, 1),),
    "rows apart": lambda h: (*h.chunk(4),),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_outputs_overlap_as_on_one_device(parity, name):
    @parity
    def script(wrap):
        model = wrap(Net(lambda net, x: OVERLAPS[name](net.a(x))))
        for _ in range(3):
            outputs = model(batch())
            sum(x.sin().sum().real for x in outputs).backward()
            outputs[0].detach().mul_(2)
            yield outputs


def test_an_overlap_that_home_cannot_locate_is_refused(parity):
    @parity(warns="overlap in memory", work="shared")
    def script(wrap):
        whole, rows = wrap(Net(lambda net, x: (h := net.a(x), h[-2:-1])))(batch())
        rows.mul_(2)
        yield whole.square().sum().backward(), whole


def test_an_overlap_with_a_conjugate_is_refused(parity):
    @parity(warns="overlap in memory", work="shared")
    def script(wrap):
        model = wrap(Net(lambda net, x: (z := torch.complex(net.a(x), x), z.conj())))
        z, conjugate = model(batch())
        z.detach().mul_(2)
        yield conjugate


def with_a_used_view(net, x):
    return (h := net.a(x)), (view := h[:, :2]), view.sum(1)


@pytest.mark.parametrize("edited", [0, 1])
@pytest.mark.parametrize("dropped", [False, True])
def test_an_edit_that_the_other_outputs_history_would_miss_is_an_error(setup, edited, dropped):
    model = abreast.parallelize(Net(with_a_used_view), setup.devices, shares=setup.shares)
    outputs = [*model(batch())]
    outputs[edited].mul_(2)
    loss = outputs[1 - edited].sum()
    if dropped:
        outputs.clear()
    with pytest.raises(RuntimeError, match=r"^abreast: .*Edit a clone"):
        loss.backward()


def test_edits_that_need_no_common_history_are_exact(parity):
    @parity
    def script(wrap):
        model = wrap(Net(with_a_used_view))
        for at in 0, 1:
            model(batch())[at].mul_(2).square().sum().backward()
            outputs = model(batch())
            outputs[at].mul_(2).square().sum().backward()
            outputs = model(batch())
            with torch.no_grad():
                outputs[at].mul_(2)
            yield outputs[1 - at].square().sum().backward()


def test_hooks_on_an_outputs_node_see_its_whole_gradient(parity):
    @parity
    def script(wrap):
        model, seen = wrap(Net(chain)), []
        for _ in range(3):
            features, logits, loss = model(batch())
            features.grad_fn.register_prehook(lambda given: (given[0] / given[0].norm(),))
            logits.grad_fn.register_hook(lambda _, given: seen.append(given))
            yield loss.backward(), seen


def test_a_hook_on_an_outputs_node_cannot_have_the_ops_inputs(setup):
    out = abreast.parallelize(Net(), setup.devices, shares=setup.shares)(batch())
    out.grad_fn.register_hook(lambda of_inputs, _: print(of_inputs[0]))
    with pytest.raises(RuntimeError, match=r"^abreast: .*Tensor.register_hook"):
        out.sum().backward()

"""Large outputs stay on their replicas through the loss, and any other use of them is exact."""

import copy
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import abreast
from abreast import torch_private
from abreast.runtime.controller.outputs import policy, remote, shortcut
from abreast.runtime.controller.split_graph import SplitGraph
from tests.exactness.edges import Net, outcome

ROWS, LENGTH, CLASSES = 12, 6, 1900
OUTPUT_BYTES = ROWS * LENGTH * CLASSES * 8
ARE_PRETEND = "tests.support.pretend.cuda" in sys.modules
"""Every kernel of a pretend GPU takes a pointer that can write, as hand-written code does."""
OBSERVED = 2
"""In so many calls the output comes home. The next one checks each loss against home's own."""


@pytest.fixture(autouse=True)
def _defers_on_gpus_too(monkeypatch):
    monkeypatch.setattr(policy, "LEAST_BYTES_ON_A_GPU", policy.LARGE_BYTES)
    if ARE_PRETEND:
        monkeypatch.setattr(torch_private, "is_copy_on_write", lambda _: True)


def head(function=None, classes=CLASSES):
    return Net(function, b=nn.Linear(4, classes))


def data():
    labels = torch.randint(CLASSES, (ROWS, LENGTH))
    labels[torch.rand(ROWS, LENGTH) < 0.2] = -100
    return torch.randn(ROWS, LENGTH, 4), labels


def facts(parity, model):
    calls = abreast.report(model).to_dict()["calls"] if parity.is_split(model) else ()
    return calls[0] if calls else {"results_on_replicas": 0, "came_home": None}


def cross_entropy(logits, y):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten())


def shifted(logits, y):
    shift = logits[..., :-1, :].contiguous()
    return nn.CrossEntropyLoss()(shift.view(-1, shift.size(-1)), y[..., 1:].reshape(-1))


def smoothed(logits, y):
    weight = torch.rand(CLASSES)
    return F.cross_entropy(logits.transpose(1, 2), y, weight, label_smoothing=0.1)


def selected(logits, y):
    return F.cross_entropy(logits[y != -100], y[y != -100], reduction="sum")


def by_hand(logits, y):
    picked = (logits / 2).log_softmax(-1).gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return -(picked * (y >= 0)).mean()


def with_z_loss(logits, y):
    return cross_entropy(logits, y) + logits.logsumexp(-1).square().mean() / 100


def with_mask(logits, y):
    return (logits.sigmoid() * (y >= 0).unsqueeze(-1)).square().sum((1, 2)).sqrt().mean()


def last_position(logits, y):
    return F.l1_loss(logits[:, -1], torch.randn(ROWS, CLASSES), weight=torch.rand(ROWS, CLASSES))


def metrics(logits, y):
    with torch.no_grad():
        correct = (logits.argmax(-1) == y).sum()
    return correct, torch.max(logits.data, 2), logits.detach().topk(3).indices


LOSSES = cross_entropy, shifted, smoothed, selected, by_hand, with_z_loss, with_mask, last_position


def test_losses_and_metrics_run_on_the_replicas(parity):
    @parity
    def script(wrap):
        model = wrap(head())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(OBSERVED + 2):
            x, y = data()
            optimizer.zero_grad()
            logits = model(x)
            losses, scores = [loss(logits, y) for loss in LOSSES], metrics(logits, y)
            del logits
            sum(losses).backward()
            optimizer.step()
            yield losses, scores
        found = facts(parity, model)
        assert found["results_on_replicas"] == 2 * 12 * parity.is_split(model)
        assert found["came_home"] is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_under_autocast(parity, mode):
    @parity(dtype=torch.float32, tolerance=1e-2)
    def script(wrap):
        model = wrap(head(classes=4 * CLASSES))
        for is_last in *[False] * (OBSERVED + 1), True:
            x, y = data()
            with mode(), torch.autocast(parity.setup.home.type, torch.bfloat16):
                logits = model(x)
                losses = shifted(logits, y), cross_entropy(logits.float(), y), by_hand(logits, y)
                # Autocast has no rule for this op, but has for those that it consists of.
                on_home = torch.inner(logits.float(), torch.ones(2, 4 * CLASSES)) if is_last else x
            yield losses, on_home.dtype
        assert facts(parity, model)["results_on_replicas"] == 2 * 3 * parity.is_split(model)


def test_a_dense_target_is_cut_before_it_is_sent(parity):
    @parity
    def script(wrap):
        model = wrap(head())
        for _ in range(OBSERVED + 2):
            before, target = parity.bytes_moved(model), torch.randn(ROWS, LENGTH, CLASSES)
            yield F.mse_loss(model(data()[0]), target).backward()
        assert parity.bytes_moved(model) - before < 1.25 * OUTPUT_BYTES
        assert facts(parity, model)["results_on_replicas"] == 2 * parity.is_split(model)


# Each use gets the output, and a loss that may be changed. It returns what is to be compared.


def read_before_the_loss(logits, y, loss):
    return logits[3, 2, :5].clone(), loss(logits).backward()


def read_before_the_backward(logits, y, loss):
    value = loss(logits)
    return value, logits.sort(-1).values[:, :, 0], value.backward()


def read_afterwards(logits, y, loss):
    probabilities = logits.softmax(-1)
    return loss(logits).backward(), probabilities[:, 0, :3].tolist()[0][0]


def edited_after_a_copy(logits, y, loss):
    doubled, view = logits * 2, logits[:, 1:]
    logits.add_(1)
    return (loss(doubled) + view.square().mean()).backward()


def edited_through_a_view(logits, y, loss):
    scaled = logits / 3
    scaled.view(-1, CLASSES)[:, ::2] = 0
    return (loss(scaled) + loss(logits)).backward()


def edited_after_it_was_saved(logits, y, loss):
    value = logits.square().mean()
    logits.detach().mul_(2)
    return outcome(value.backward)


def edited_unseen_after_it_was_saved(logits, y, loss):
    value = logits.square().mean()
    logits.data.mul_(2)
    return value.backward()


def data_replaced(logits, y, loss):
    logits.data = logits.data.clamp(-0.1, 0.1)
    return loss(logits).backward()


def data_of_another_type(logits, y, loss):
    values = logits.detach()
    values.data = values.data[:, :2].float()
    return values.shape, values.dtype, (values > 0).sum()


def operand_edited_before_the_loss(logits, y, loss):
    shift = torch.randn(CLASSES)
    moved = logits + shift
    shift.zero_()
    return loss(moved).backward()


def labels_edited(logits, y, loss):
    value = cross_entropy(logits, y)
    y.clamp_(min=5)
    return outcome(value.backward)


def labels_edited_unseen(logits, y, loss):
    value = cross_entropy(logits, y)
    y.data.clamp_(min=5)
    return value.backward()


def result_edited(logits, y, loss):
    value = logits.logsumexp(-1)
    value.mul_(2)
    return outcome(value.sum().backward)


def result_edited_unseen(logits, y, loss):
    value = logits.logsumexp(-1)
    value.data.add_(1)
    return value.sum().backward()


def loss_scaled_in_place(logits, y, loss):
    value = cross_entropy(logits, y)
    value /= 4
    return value.backward()


def hook_on_the_output(logits, y, loss):
    value = loss(logits)
    logits.register_hook(lambda g: g.clamp(-1e-4, 1e-4))
    return value.backward()


def hook_on_the_way(logits, y, loss):
    scaled = logits * 2
    value = loss(scaled) + scaled.mean()
    scaled.register_hook(lambda g: g / g.norm())
    return value.backward()


def retained_on_the_way(logits, y, loss):
    (scaled := logits * 2).retain_grad()
    return loss(scaled).backward(), scaled.grad


def gradient_on_the_way(logits, y, loss):
    return grad(loss(scaled := logits * 2), [scaled, logits])


def second_derivative(logits, y, loss):
    (slope,) = grad(loss(logits), logits, create_graph=True)
    return slope.square().sum().backward()


def two_backwards(logits, y, loss):
    value = loss(logits)
    value.backward(retain_graph=True)
    return (value + by_hand(logits, y)).backward(), outcome(value.backward)


def loss_again_after_the_backward(logits, y, loss):
    return loss(logits).backward(), loss(logits)


def as_a_leaf(logits, y, loss):
    leaf = logits.detach().requires_grad_()
    loss(leaf).backward()
    return logits.backward(leaf.grad)


def detached_in_place(logits, y, loss):
    scaled = logits * 2
    scaled.detach_()
    return loss(scaled * logits).backward()


def with_a_trained_operand(logits, y, loss):
    temperature = torch.tensor(2.0, requires_grad=True)
    return loss(logits / temperature).backward(), temperature.grad


def in_a_checkpoint(logits, y, loss):
    return checkpoint(cross_entropy, logits, y, use_reentrant=False).backward()


def along_the_batch(logits, y, loss):
    return (logits[3:9].var() + logits.mean(0).square().mean()).backward()


def with_a_bad_label(logits, y, loss):
    y[-1, -1] = CLASSES
    if logits.is_cpu:
        with pytest.raises(IndexError, match="out of bounds"):
            cross_entropy(logits, y)
    return logits.sin().sum().backward()


def copied(logits, y, loss):
    return copy.deepcopy(logits.detach()[:, 0]), nn.Parameter(logits.detach()).sum()


def with_legacy_constructors(logits, y, loss):
    scale = logits.new_tensor(0.5) + logits.new(CLASSES).fill_(0.1)
    return logits.type(), loss(logits * scale).backward()


def unused_result(logits, y, loss):
    return logits.softmax(-1).max().item(), loss(logits).backward()


STAY = loss_scaled_in_place, two_backwards, loss_again_after_the_backward, unused_result
USES = (
    *(read_before_the_loss, read_before_the_backward, read_afterwards, edited_after_a_copy),
    *(edited_through_a_view, edited_after_it_was_saved, edited_unseen_after_it_was_saved),
    *(data_replaced, operand_edited_before_the_loss, labels_edited, labels_edited_unseen),
    *(result_edited, result_edited_unseen, hook_on_the_output, hook_on_the_way),
    *(retained_on_the_way, gradient_on_the_way, second_derivative, as_a_leaf, detached_in_place),
    *(with_a_trained_operand, in_a_checkpoint, with_a_bad_label, copied, along_the_batch),
    *(data_of_another_type, with_legacy_constructors, *STAY),
)
ON_THE_WAY = (
    lambda x: x.double(),
    lambda x: x.to(x.device, torch.float64).contiguous(),
    lambda x: x.view(-1, CLASSES).view(ROWS, LENGTH, -1),
    lambda x: x.permute(1, 0, 2).contiguous().transpose(0, 1),
    lambda x: x[:, :, None].squeeze(2),
    lambda x: 30 * (x / 30).tanh(),
    lambda x: x - x.detach().amax(-1, keepdim=True),
    lambda x: x.masked_fill(torch.rand(CLASSES) < 0.1, -5),
    lambda x: x.chunk(2, 1)[1].mean(1, keepdim=True).detach() + x,
)


@pytest.mark.parametrize("seed", range(2))
def test_random_uses_after_the_first_calls(parity, seed):
    """Each use comes once, after a step that shows the output to be on the replicas again."""

    @parity(work="shared")
    def script(wrap):
        model, choices = wrap(head()), random.Random(seed)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for use in None, None, *choices.sample(USES[seed::2], len(USES[seed::2])):
            ops, chosen = choices.choices(ON_THE_WAY, k=2), choices.choice(LOSSES)
            for is_usual in (True, False) if use else (True,):
                x, y = data()

                def loss(logits, y=y, ops=ops, chosen=chosen):
                    return chosen(ops[1](ops[0](logits)), y)

                optimizer.zero_grad()
                before = facts(parity, model)["results_on_replicas"]
                logits = model(x)
                assert (type(logits) is not torch.Tensor) == bool(use and parity.is_split(model))
                value = loss(logits).backward() if is_usual else use(logits, y, loss)
                if use and parity.is_split(model) and (is_usual or use in STAY):
                    assert facts(parity, model)["results_on_replicas"] > before
                    assert logits.thunk is not None, use
                del logits
                optimizer.step()
                yield value


def with_features(net, x):
    features = checkpoint(net.a, x, use_reentrant=False).tanh()
    return features, net.b(features).log_softmax(-1)


def test_other_outputs_and_inputs_get_their_gradients(parity):
    @parity(work="shared", warns="")
    def script(wrap):
        model = wrap(head(with_features))
        for step in range(OBSERVED + 4):
            (x, y), is_late = data(), step - OBSERVED
            features, scores = model(x.requires_grad_())
            features.register_hook(lambda g: g / g.norm())
            if is_late == 3:  # The model's own backward reads this output.
                scores.data.mul_(2)
            loss = F.nll_loss(scores.mT, y) + features.mean()
            del scores
            yield (
                grad(loss, [x, features, model.b.bias]) if is_late == 1 else loss.backward(),
                x.grad,
            )
        assert facts(parity, model)["results_on_replicas"] == 3 * parity.is_split(model)


def test_a_metric_of_logits_beside_a_loss(parity):
    @parity
    def script(wrap):
        model = wrap(head(lambda net, x: ((h := net.b(x)).square().mean(), h)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            (x, y), before = data(), parity.bytes_moved(model)
            loss, logits = model(x)
            (loss + shifted(logits, y)).backward()
            optimizer.step()
            yield metrics(logits, y)
        assert parity.bytes_moved(model) - before < OUTPUT_BYTES / 2


class ThroughDLPack(torch.autograd.Function):
    """Like a loss in C++, it takes the memory without telling torch's dispatcher."""

    @staticmethod
    def forward(ctx, logits):
        ctx.values = torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits))
        return ctx.values.square().sum() / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.values


def assigned(logits, kept):
    kept[:] = kept or [torch.empty(0)]
    kept[0].data = logits


NEED_STORAGE = {
    "DLPack": lambda x, _: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach()))[0, 0].sum(),
    "a Function": lambda x, _: ThroughDLPack.apply(x).backward(),
    "assigned": assigned,
    "collected": lambda x, kept: kept.append(x),
}


@pytest.mark.parametrize("name", NEED_STORAGE)
def test_an_output_that_needs_storage_keeps_coming_home(parity, name):
    if name in ("DLPack", "a Function") and ARE_PRETEND:
        pytest.skip("pretend GPUs have no DLPack")

    @parity(work="shared")
    def script(wrap):
        model, kept = wrap(head()), []
        for _ in range(OBSERVED + 2):
            x, y = data()
            logits = model(x)
            assert type(logits) is torch.Tensor
            yield metrics(logits, y)[0], NEED_STORAGE[name](logits, kept)


@pytest.mark.parametrize("reason", ["uses it in `sort`", "keeps it over several calls"])
def test_an_output_that_is_read_in_each_step_stops_being_deferred(parity, reason):
    @parity(work="shared")
    def script(wrap):
        model, kept = wrap(head()), []
        for _ in range(OBSERVED + 5):
            with torch.no_grad():
                logits = model(data()[0])
                kept.append(logits.sort().values if "sort" in reason else logits.sigmoid())
        yield [x[:, 0, :3] for x in kept]
        assert type(logits) is torch.Tensor
        assert not parity.is_split(model) or reason in " ".join(str(abreast.report(model)).split())


def test_the_replicas_drop_the_output_before_their_backward(parity, monkeypatch):
    @parity
    def script(wrap):
        model, held = wrap(head()), []
        for _ in range(OBSERVED + 1):
            x, y = data()
            logits = model(x)
            keeper = getattr(logits, "keeper", None)
            loss = shifted(logits, y)
            del logits
            if keeper:  # Home's graph still has the output, until the backward has walked that.
                assert keeper() is not None
                run_pass = SplitGraph.backward

                def noting(*args, keeper=keeper, run_pass=run_pass):
                    held.append(keeper() is not None)
                    return run_pass(*args)

                monkeypatch.setattr(SplitGraph, "backward", noting)
            yield loss.backward()
        assert held == [False] * parity.is_split(model)


def test_a_recipe_that_differs_from_homes_result_is_not_used(parity, monkeypatch):
    def wrong(*args):
        result = recipe_pass(*args)
        return result._replace(values=[x * 1.01 for x in result.values])

    recipe_pass = remote.recipe_pass
    monkeypatch.setattr(shortcut, "recipe_pass", wrong)

    @parity
    def script(wrap):
        model = wrap(head())
        for _ in range(OBSERVED + 2):
            x, y = data()
            (loss := cross_entropy(logits := model(x), y)).backward()
            yield loss
        assert type(logits) is torch.Tensor
        assert not parity.is_split(model) or "differed" in facts(parity, model)["came_home"]


def test_a_view_that_the_loop_still_holds_comes_home_at_the_step(parity):
    @parity
    def script(wrap):
        model = wrap(head())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(OBSERVED + 2):
            x, y = data()
            logits = model(x).view(-1, CLASSES)
            F.cross_entropy(logits, y.flatten()).backward()
            optimizer.step()
            yield logits.argmax(-1)
        if parity.is_split(model):
            assert facts(parity, model)["results_on_replicas"] == 2
            assert "at optimizer.step()" in facts(parity, model)["came_home"]


def test_a_replay_on_home_alone_repeats_the_loss(parity):
    @parity(warns="repeated on .* alone", work="shared")
    def script(wrap):
        model = wrap(head())
        for step in range(OBSERVED + 1):
            x, y = data()
            loss = shifted(model(x), y)
            if step == OBSERVED:
                x.data.mul_(2)
            yield loss.backward()
        assert facts(parity, model)["came_home"] is None
        assert facts(parity, model)["results_on_replicas"] == parity.is_split(model)


def test_an_output_that_is_later_stored_in_the_model_keeps_the_calls_split(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(head(lambda net, x: net.b(x) + net.last.mean()))
        model.last = torch.zeros(1)
        for step in range(OBSERVED + 3):
            x, y = data()
            logits = model(x)
            assert step != OBSERVED or (type(logits) is not torch.Tensor) == parity.is_split(model)
            if step >= OBSERVED:
                model.last = logits.detach().softmax(-1)
            yield cross_entropy(logits, y).backward()
        assert facts(parity, model).get("split_calls", OBSERVED + 3) == OBSERVED + 3

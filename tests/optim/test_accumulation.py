"""The micro-batches of an accumulation need one reduction, and any use of `.grad` is exact."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import abreast
from abreast.optim import router
from tests.optim.loops import loss_of, network, steps_of


def accumulating(wrap, shards, lengths, between=lambda model, step, piece: None, **zeroing):
    model = wrap(network(), shard_optimizer=shards)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, length in enumerate(lengths):
        seen = []
        for piece in range(length):
            loss_of(model, 6 + piece).backward()
            seen.append(between(model, step, piece))
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad(**zeroing)
        yield seen


def test_one_reduction_once_the_loop_has_shown_its_pattern(parity, shards):
    run = parity.check(lambda wrap: accumulating(wrap, shards, [3, 3, 3, 2, 3, 4, 4]))
    # The first is unknown, a shorter one is reduced when it is clipped, and a longer one twice.
    assert steps_of(run)["reductions"] == 3 + 1 + 1 + 1 + 1 + 2 + 1
    assert steps_of(run)["sharded_steps" if shards else "repeated_steps"] == 6 + shards


@pytest.mark.parametrize("wrapper", [False, True], ids=["parallelize", "DataParallel"])
def test_no_sync_says_so_from_the_first_step(setup, wrapper):
    plain = network().to(setup.home, torch.float64)
    wrap = abreast.DataParallel if wrapper else abreast.parallelize
    model = wrap(copy.deepcopy(plain), setup.devices, shares=setup.shares)
    for length in 4, 2, 3:
        model.zero_grad(), plain.zero_grad()
        for piece in range(length):
            x = torch.randn(9, 5, dtype=torch.float64, device=setup.home)
            plain(x).sum().backward()
            with model.no_sync() if piece < length - 1 else contextlib.nullcontext():
                model(x).sum().backward()
        assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())
        torch.testing.assert_close(
            *([x.grad for x in each.parameters()] for each in (model, plain))
        )
    assert abreast.report(model).to_dict()["optimizer"]["reductions"] == 3


def test_no_sync_on_one_device_and_in_copies():
    model = abreast.parallelize(network(), "cpu")
    with model.no_sync():
        loss_of(model).backward()
    assert b"abreast" not in pickle.dumps(model)
    assert not hasattr(copy.deepcopy(model), "no_sync")
    assert not hasattr(abreast.release(model), "no_sync")


def set_data(model):
    model[0].bias.grad.data = model[0].bias.grad.data.clamp(-0.01, 0.01)


def scale_data(model):
    model[0].bias.grad.data *= 2


def add_noise(model):
    gradient = model[2].weight.grad.data
    gradient.add_(gradient.new(gradient.size()).fill_(0.1)).mul_(gradient.new_tensor(0.5))
    return gradient.type()


def clamp_into_itself(model):
    torch.clamp(model[2].weight.grad, -0.01, 0.01, out=model[2].weight.grad)


def read_under_inference_mode(model):
    with torch.inference_mode():
        return torch.detach(model[0].bias.grad).sum().item()


USES = {
    "legacy constructors": add_noise,
    "out": clamp_into_itself,
    "inference mode": read_under_inference_mode,
    "read": lambda model: model[2].weight.grad.sum(),
    "numpy": lambda model: model[2].bias.grad.numpy(force=True).tolist(),
    "print": lambda model: len(repr(model[2].bias.grad)) > 0,
    "copy": lambda model: copy.deepcopy(model[2].weight.grad),
    "pickle": lambda model: pickle.loads(pickle.dumps(model[2].weight.grad)),
    "edit": lambda model: model[2].weight.grad[0].add_(1).clone(),
    "set data": set_data,
    "scale data": scale_data,
    "drop one": lambda model: setattr(model[2].weight, "grad", None),
    "drop all": lambda model: model.zero_grad(),
    "zero all": lambda model: model.zero_grad(set_to_none=False),
    "replace": lambda model: setattr(model[0].bias, "grad", torch.ones(7)),
    "swap": lambda model: setattr(model[3].weight, "grad", model[4].bias.grad[:1].clone()),
    "penalty": lambda model: model[0].weight.square().sum().backward(),
    "whole call": lambda model: loss_of(model, 1).backward(),
    "weights": lambda model: model[0].weight.data.mul_(0.9).clone(),
    "hook": lambda model: model[0].weight.register_hook(lambda x: 2 * x) and None,
    "freeze": lambda model: model[0].requires_grad_(not model[0].bias.requires_grad) and None,
    "move": lambda model: model.to(model[0].bias.device) and None,
    "evaluate": lambda model: torch.no_grad()(loss_of)(model),
    "autograd.grad": lambda model: torch.autograd.grad(loss_of(model), model[0].bias),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_in_the_middle_of_an_accumulation(parity, shards, use):
    def between(model, step, piece):
        return USES[use](model) if step in (2, 3) and piece == 1 else None

    run = parity.check(lambda wrap: accumulating(wrap, shards, [4] * 5, between), work="shared")
    assert steps_of(run)["reductions"] < steps_of(run)["backward_passes"]


def test_gradients_that_are_zeroed_in_place(parity, shards):
    @parity(work="shared")
    def run(wrap):
        yield [*accumulating(wrap, shards, [3] * 4, set_to_none=False)]

    assert steps_of(run)["sharded_steps" if shards else "repeated_steps"] == 3 + shards
    assert steps_of(run)["reductions"] == 3 + 3


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_the_script_holds_sees_later_passes(parity, shards, set_to_none):
    held = []

    def between(model, step, piece):
        if step == 2 and piece == 0:
            held[:] = model[0].weight.grad, model[2].bias.grad.detach()
        return [x.clone() for x in held] if step >= 2 and piece == 2 else None

    @parity(work="shared")
    def run(wrap):
        yield [*accumulating(wrap, shards, [3] * 4, between, set_to_none=set_to_none)]


@pytest.mark.parametrize(
    "hold", [lambda x: x, torch.Tensor.detach, torch.Tensor.numpy, lambda x: x[0]]
)
def test_a_zeroed_gradient_that_the_script_holds_stays_the_gradient(parity, setup, hold):
    if hold is torch.Tensor.numpy and setup.home.type != "cpu":
        pytest.skip("NumPy has no GPU arrays")

    @parity(work="shared")
    def run(wrap):
        model = wrap(network())
        for step in range(3):
            model.zero_grad(set_to_none=False)
            held = hold(model[2].weight.grad) if step else [0.0]
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss_of(model).backward()
            seen = torch.tensor(held[0].tolist() if step else held)
            loss_of(model).backward()
        yield seen


def test_a_hook_on_a_weights_autograd_node_gets_each_gradient(parity, shards):
    @parity
    def run(wrap):
        nodes = []

        def between(model, step, piece):
            if step == 2 and not piece:
                nodes.append(torch.autograd.graph.get_gradient_edge(model[0].bias).node)
                nodes[0].register_prehook(lambda x: None if x[0] is None else (3 * x[0],))

        return accumulating(wrap, shards, [3] * 4, between)


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_a_layer_that_grows_through_data(parity, shards, keeps_gradients):
    @parity(work="shared")
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        for step in range(4):
            for _ in range(2):
                loss_of(model).backward()
            if not keeps_gradients:
                model.zero_grad()
            for weight in model[4].parameters() if step == 2 else ():
                for each in weight, *[weight.grad] * keeps_gradients:
                    each.data = torch.cat([each.data, each.data[:1]])
        yield


def test_two_calls_in_one_loss_need_one_reduction(parity, shards):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(5):
            optimizer.zero_grad()
            (loss_of(model) * loss_of(model)).backward()
            yield optimizer.step()

    assert steps_of(run)["reductions"] == 2 + 4
    assert steps_of(run)["sharded_steps" if shards else "repeated_steps"] == 4 + shards


def test_a_script_that_reads_after_each_pass_is_soon_reduced_at_once(parity):
    kinds = []

    def between(model, step, piece):
        kinds.append(type(model[0].bias.grad))
        return model[0].bias.grad.sum()

    parity.check(lambda wrap: accumulating(wrap, False, [3] * 6, between))
    assert len(kinds) - kinds.count(torch.Tensor) == 1


def test_batches_that_are_too_large_to_keep_are_reduced_at_once(parity, monkeypatch):
    monkeypatch.setattr(router, "RECORDED_BYTES", 0)
    monkeypatch.setattr(
        router.PassRecord, "nbytes", property(lambda _: 10**6, lambda *_: None), raising=False
    )
    run = parity.check(lambda wrap: accumulating(wrap, False, [3] * 3))
    assert steps_of(run)["reductions"] == 9


def test_a_model_that_is_dropped_in_an_accumulation_is_freed(setup):
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares)
    plain, x = copy.deepcopy(model), torch.randn(9, 5, device=setup.home)
    plain(x).sum().backward()
    with model.no_sync():
        model(x).sum().backward()
    gradient, gone = model[0].bias.grad, [weakref.ref(model), weakref.ref(model[0].bias)]
    assert type(gradient) is not torch.Tensor
    del model
    gc.collect()
    assert [each() for each in gone] == [None, None]
    torch.testing.assert_close(gradient + 0, plain[0].bias.grad)

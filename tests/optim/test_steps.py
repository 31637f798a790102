"""Workers repeat the optimizer's step, or take a shard of it, and the numbers are one device's."""

import copy
import functools
import gc
import io
import pickle

import pytest
import torch
from torch import nn

import abreast
from abreast.optim import update
from abreast.transport import buckets
from tests.optim.loops import loss_of, network, state_of, steps_of

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1),
    "nesterov": functools.partial(
        torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True
    ),
    "fused sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "foreach adamw": functools.partial(torch.optim.AdamW, lr=0.01, amsgrad=True, foreach=True),
    "fused adamw": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
    "fused adagrad": functools.partial(torch.optim.Adagrad, lr=0.01, fused=True),
    "tensor lr": lambda weights: torch.optim.Adam(weights, lr=torch.tensor(0.01)),
    **{cls.__name__: cls for cls in sorted(update.ELEMENTWISE, key=str) if cls.__name__ != "SGD"},
}


def taken_by_workers(run, shards):
    return steps_of(run)["sharded_steps" if shards else "repeated_steps"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizers_with_a_scheduler_and_clipping(parity, shards, name):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = OPTIMIZERS[name](model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for _ in range(5):
            optimizer.zero_grad()
            loss_of(model).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
            optimizer.step()
            scheduler.step()
            yield norm, state_of(optimizer)

    assert taken_by_workers(run, shards) == (5 if shards else 4)
    assert steps_of(run)["reason"] is None


def test_no_weights_are_sent_after_a_repeated_step(setup, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1 << 10)
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares)
    optimizer = torch.optim.Adam(model.parameters())
    transport, broadcasts = None, []
    for step in range(8):
        if step == 4:
            transport = abreast.api.lookup(model).pool.worker_set.transport
            broadcast = transport.broadcast
            spy = lambda team, sent: (broadcasts.extend(sent), broadcast(team, sent))[1]  # noqa: B023, E731
            monkeypatch.setattr(transport, "broadcast", spy)
        if step == 7:
            assert not broadcasts
            with torch.no_grad():
                model[0].bias += 1
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    assert broadcasts


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("clips", [False, True], ids=["unclipped", "clipped"])
def test_a_grad_scaler_that_meets_an_overflow(parity, setup, shards, fused, clips):
    @parity(dtype=torch.float32, tolerance=1e-4)
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler(setup.home.type, init_scale=16.0)
        for step in range(6):
            optimizer.zero_grad()
            outputs = model(torch.randn(12, 5))
            scaler.scale(outputs.square().mean() * (1e38 if step == 3 else 1)).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
            scaler.step(optimizer)
            scaler.update()
            if step == 3:
                optimizer.zero_grad()
            yield scaler.get_scale()

    assert run.steps[-1].numbers["['yielded']"] == 8
    assert taken_by_workers(run, shards) == (6 if fused else 5) - (not shards)
    assert steps_of(run)["reason"] is None


def test_a_grad_scaler_sees_an_overflow_in_a_workers_chunk(setup):
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares, shard_optimizer=True)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(setup.home.type),
    )
    last = nn.Linear(2, 1, bias=False, device=setup.home).requires_grad_(False)
    last.weight.copy_(torch.tensor([[0, 1e33]]))
    model[4].weight.data.zero_()  # So only the last rows of the last layer's gradients overflow.
    before = copy.deepcopy(model.state_dict())
    scaler.scale(last(model(torch.randn(12, 5))).sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), before)
    assert model[4].bias.grad.isinf().tolist() == [False, True]


def test_a_step_with_a_closure_and_hooks(parity, shards):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer, seen = torch.optim.Adam(model.parameters()), []
        optimizer.register_step_pre_hook(lambda own, *_: own.param_groups[0].update(lr=0.05))
        optimizer.register_step_post_hook(
            lambda *_: seen.append(model[0].bias.grad + model[0].bias)
        )

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        for _ in range(4):
            yield optimizer.step(closure), seen

    assert taken_by_workers(run, shards) == (4 if shards else 3)


class SignSgd(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad.sign(), alpha=0.01)


def test_an_unknown_optimizer_steps_on_home_and_the_report_says_why(parity, shards):
    @parity(warns="saves no memory, since .* SignSgd" if shards else None)
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = SignSgd(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            yield optimizer.step()

    assert steps_of(run)["home_steps"] == 3
    assert "how SignSgd steps" in " ".join(repr(abreast.report(run.models[0])).split())


UNSEEN_EDITS = {
    "gradient through data": lambda weight, state: weight.grad.data.mul_(2),
    "gradient": lambda weight, state: weight.grad.mul_(2),
    "weight through data": lambda weight, state: weight.data.clamp_(-0.2, 0.2).add_(0.01),
    "state": lambda weight, state: state and state["exp_avg"].data.neg_(),
    "counter": lambda weight, state: state and state["step"].fill_(1),
}


@pytest.mark.parametrize("edit", UNSEEN_EDITS)
def test_edits_that_begin_late_are_noticed_and_end_the_repetition(parity, shards, edit):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for step in range(10):
            optimizer.zero_grad()
            loss_of(model).backward()
            for weight in model.parameters() if step >= 4 else ():
                UNSEEN_EDITS[edit](weight, optimizer.state[weight])
            optimizer.step()
            optimizer.zero_grad()
            yield loss_of(model)

    if shards:
        assert taken_by_workers(run, shards) == 10
    elif edit in ("state", "counter"):  # The state is sent after a miss, with that step's edit.
        assert taken_by_workers(run, shards) < 8
    else:
        assert 3 <= taken_by_workers(run, shards) <= 5
        assert steps_of(run)["reason"]


def test_a_weight_that_is_also_used_outside_the_model_is_sent(parity, shards):
    @parity
    def run(wrap):
        model, scale = wrap(network(), shard_optimizer=shards), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.01, fused=True)
        for _ in range(6):
            optimizer.zero_grad()
            (scale * loss_of(model) + model[4].bias.square().sum()).backward()
            optimizer.step()
            yield scale

    assert taken_by_workers(run, shards) == (6 if shards else 5)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_weights_that_share_memory_or_are_listed_twice(parity, shards):
    @parity
    def run(wrap):
        model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
        model[2].weight = nn.Parameter(model[0].weight.t())
        model = wrap(model, shard_optimizer=shards)
        optimizer = torch.optim.Adam([*model.parameters(), model[0].bias], 0.01)
        optimizer.state["epoch"] = 3
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model).backward()
            yield optimizer.step(), state_of(optimizer)["epoch"]


def test_gradients_that_were_assigned_under_inference_mode(parity, shards):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            loss_of(model).backward()
            with torch.inference_mode():
                model[0].bias.grad = model[0].bias.grad * 2
            optimizer.step()
            yield optimizer.zero_grad()


def test_weights_that_keep_getting_new_memory_end_the_repetition(parity):
    @parity
    def run(wrap):
        model = wrap(network())
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(6):
            optimizer.zero_grad()
            loss_of(model).backward()
            yield optimizer.step()
            for weight in model.parameters():
                weight.data = weight.data.clamp(-0.3, 0.3)

    assert steps_of(run)["repeated_steps"] == 2
    assert "assigns to the weights' `.data`" in steps_of(run)["reason"]


def test_two_optimizers_after_one_clipping(parity, shards):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=shards)
        weights = [*model.parameters()]
        optimizers = torch.optim.SGD(weights[:3], 0.1, 0.9), torch.optim.Adam(weights[3:])
        for _ in range(6):
            model.zero_grad()
            loss_of(model).backward()
            nn.utils.clip_grad_norm_(weights, 0.01)
            yield [optimizer.step() for optimizer in optimizers]

    assert taken_by_workers(run, shards) == (12 if shards else 10)
    assert steps_of(run)["reason"] is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_compiled_step(parity, shards):
    @parity(work="shared")
    def run(wrap):
        torch.compiler.reset()
        model = wrap(nn.Linear(5, 2), shard_optimizer=shards)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        step = torch.compile(optimizer.step, backend="eager")
        for length in 2, 2, 1, 2:
            model.zero_grad()
            for _ in range(length):
                loss_of(model).backward()
            yield step()


def held_by_a_worker(worker):
    return {name: len(worker.tables[name]) for name in ("sums", "optimizer states")}


def test_workers_free_the_gradients_after_the_step_and_the_state_at_release(setup, shards):
    model = abreast.parallelize(
        network(), setup.devices, shares=setup.shares, shard_optimizer=shards
    )
    optimizer, pool = torch.optim.Adam(model.parameters()), abreast.api.lookup(model).pool

    def held():
        gc.collect()
        with pool.session(pool.ranks) as (_, session):
            session.send({1: held_by_a_worker})
            return sum(session.values()[1].values())

    before = held()
    for _ in range(3):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert held() == before + 1
    abreast.release(model)
    assert held() == before


def test_a_checkpoint_resumes_on_any_number_of_devices(parity, setup):
    @parity(work="shared")
    def run(wrap):
        file = io.BytesIO()
        for count, shards in (3, True), (2, True), (1, False), (3, False), (3, True):
            options = {"devices": setup.devices[:count], "shares": [1] * count}
            model = wrap(network(), shard_optimizer=shards, **options)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            if file.tell():
                assert b"abreast" not in file.getvalue()
                file.seek(0)
                weights, state = torch.load(file, "cpu", weights_only=True)
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            for _ in range(3):
                optimizer.zero_grad()
                loss_of(model).backward()
                optimizer.step()
            optimizer.zero_grad()
            torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
            yield state_of(optimizer)

    assert steps_of(run)["sharded_steps"] == 3


def test_home_holds_only_its_chunks(setup):
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares, shard_optimizer=True)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        sum(weight.grad.data.norm(2).item() for weight in model.parameters())
        optimizer.step()
        optimizer.state_dict()
    for weight in model.parameters():
        for tensor in weight.grad, *(optimizer.state[weight][k] for k in ("exp_avg", "exp_avg_sq")):
            slot = tensor.slot
            assert slot.whole is None
            assert len(slot.source.own.tensors[slot.index]) == -(-weight.numel() // 3)


def test_the_chunks_of_state_that_has_come_home_are_freed(setup):
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares, shard_optimizer=True)
    optimizer = torch.optim.Adam(model.parameters())
    loss_of(model).backward()
    optimizer.step()
    state = optimizer.state[model[0].weight]
    source, index = state["exp_avg"].slot.source, state["exp_avg"].slot.index
    state["exp_avg"].sum()
    optimizer.step()
    assert state["exp_avg_sq"].slot.source is source
    assert not source.own.tensors[index].numel()


def test_an_error_in_a_backward_leaves_a_sharded_optimizer_of_use(parity):
    @parity(work="shared")
    def run(wrap):
        model = wrap(network(), shard_optimizer=True)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            loss = loss_of(model)
            if step == 1:
                model[4].weight.detach().mul_(1)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
                continue
            loss.backward()
            yield optimizer.step()


def test_sharded_state_that_the_script_holds_follows_the_steps(parity):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=True)
        optimizer, held = torch.optim.Adam(model.parameters()), []
        for step in range(5):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            if step == 1:
                first, second = (optimizer.state[x]["exp_avg"] for x in model[0].parameters())
                held = [first.view(-1), second]
            copies = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
            assert b"abreast" not in pickle.dumps(optimizer)
            yield held, [state_of(each) for each in copies]

    assert steps_of(run)["sharded_steps"] == 5


def test_an_alias_of_a_gradient_keeps_its_memory_when_data_is_assigned(parity):
    @parity
    def run(wrap):
        model = wrap(network(), shard_optimizer=True)
        optimizer = torch.optim.Adam(model.parameters())
        first, second, third = model[0].weight, model[2].weight, model[4].weight
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model).backward()
            exact = first.grad.detach()
            first.grad.data = exact.sign()  # As a compressor with error feedback does.
            alias = second.grad.data
            alias.data = torch.ones_like(second)
            held = third.grad
            held.sin()
            late = held.detach()
            third.grad.data = late * 2
            optimizer.step()
            average = optimizer.state[first]["exp_avg"]
            before = average.data
            average.data = before / 2
            yield exact - first.grad, alias + 0, held - late, before - average

    assert steps_of(run)["sharded_steps"] == 4


def test_weights_that_are_clamped_after_each_sharded_step_repeat_no_forward(parity):
    @parity  # That shows a step in which each row was computed only once.
    def run(wrap):
        model = wrap(network(), shard_optimizer=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            loss_of(model).backward()
            optimizer.step()
            yield model[0].weight.data.clamp_(-0.3, 0.3).add_(0.01)


def test_a_wrong_sharded_step_is_caught(setup, monkeypatch):
    model = abreast.parallelize(network(), setup.devices, shares=setup.shares, shard_optimizer=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss_of(model).backward()
    copy_from_rows = abreast.transport.chunks.copy_from_rows
    wrong = lambda rows, flats: copy_from_rows(rows.flip(0) if len(flats) > 1 else rows, flats)  # noqa: E731
    monkeypatch.setattr(abreast.transport.chunks, "copy_from_rows", wrong)
    with pytest.raises(RuntimeError, match="other values than one device's step"):
        optimizer.step()

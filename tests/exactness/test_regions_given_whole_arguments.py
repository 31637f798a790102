"""Modules that shard a replicated tensor themselves: one that they are given, or an expansion."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.runtime.controller.call import SplitCall
from tests.exactness.test_regions import STEADY, assert_native, noted
from tests.support.training import Net, mlp, score, train

ROWS = 12


def tokens(step):
    """The largest id moves between the replicas' rows, once the first calls are over."""
    ids = torch.randint(6, (ROWS, 5))
    ids[:, 0] = 6
    if step >= STEADY:
        ids[step % 2 * (ROWS - 1), 1] = 7 + step % 3
    return ids


def embedded(m, ids):
    return m.f(m.table(ids).sin()).cos() * 2


def part_with(body):
    return Net(body, table=nn.Embedding(10, 3), other=nn.Embedding(10, 3), f=mlp(3), seen=0)


def trained(model, steps=STEADY + 3, before_each=lambda step: None):
    for step in range(steps):
        before_each(step)
        yield from train(model, lambda n=step: score(model(tokens(n))), steps=1)


def calls_it(m, ids):
    return m.part(ids).roll(1, 0) * ids.max()


def embeds_twice(m, ids, again=None):
    return embedded(m, ids) + m.other(ids if again is None else again)


def calls_it_with_the_same_tensor_twice(m, ids):
    return m.part(ids, again=ids).roll(1, 0)


def calls_it_in_a_checkpoint(m, ids):
    return checkpoint(m.part, ids, use_reentrant=False).roll(1, 0)


def calls_it_time_first(m, ids):
    return m.part(ids.T).roll(1, 1)


def calls_it_after_a_gather(m, ids):
    return m.part(m.part.table(ids).detach().roll(1, 0)).roll(1, 0)


def with_a_residual(m, h):
    return h + m.f(m.f(h).sin()).cos()


@pytest.mark.parametrize(
    ("forward", "body"),
    [
        (calls_it, embedded),
        (calls_it, embeds_twice),
        (calls_it_with_the_same_tensor_twice, embeds_twice),
        (calls_it_in_a_checkpoint, embedded),
        (calls_it_time_first, embedded),
        (calls_it_after_a_gather, with_a_residual),
    ],
)
def test_such_a_module_is_a_region(parity, setup, tmp_path, forward, body):
    log = tmp_path / "ways"

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(forward, part=noted(part_with(body), log)))
        yield from trained(model, before_each=lambda step: log.write_text(""))

    assert_native(log, setup, calls=2 if forward is calls_it_in_a_checkpoint else 1)


def reads_the_largest_id(m, ids, box):
    return embedded(m, ids) * ids.max(), None


def sums_the_ids_first(m, ids, box):
    return ids.sum(0)[:, None] * embedded(m, ids), None


def embeds_the_ids_and_their_reverse(m, ids, box):
    return embedded(m, ids) + m.other(ids.flip(0)), None


def returns_the_ids(m, ids, box):
    return embedded(m, ids), ids


def stores_the_ids(m, ids, box):
    box.append(ids)
    return embedded(m, ids), None


def reads_the_ids_from_a_list_too(m, ids, box):
    return embedded(m, ids) + m.other(box[0]), None


def reads_the_ids_from_a_list_alone(m, ids, box):
    return embedded(m, box[0]), None


def scales_by_the_number_of_rows(m, ids, box):
    return embedded(m, ids) / len(ids), None


def counts_the_tokens(m, ids, box):
    m.seen += ids.numel()
    return embedded(m, ids), None


def numbers_the_rows(m, ids, box):
    return embedded(m, ids) + torch.arange(len(ids))[:, None, None], None


def writes_to_a_view_of_the_ids(m, ids, box):
    box[1].clamp_(max=box[1].dim() + 3)
    return embedded(m, ids), None


@pytest.mark.parametrize(
    "body",
    [
        reads_the_largest_id,
        sums_the_ids_first,
        embeds_the_ids_and_their_reverse,
        returns_the_ids,
        stores_the_ids,
        reads_the_ids_from_a_list_too,
        reads_the_ids_from_a_list_alone,
        scales_by_the_number_of_rows,
        counts_the_tokens,
        numbers_the_rows,
        writes_to_a_view_of_the_ids,
    ],
)
def test_a_module_that_needs_the_whole_argument_too(parity, body):
    def forward(m, given):
        ids = given.clone()
        box = [ids if "list" in body.__name__ else None, ids[-1]]
        h, returned = m.part(ids, box)
        for whole in (ids, returned, *box[2:]):
            h = h if whole is None else h * whole.max() / 7
        return h + m.part.seen / 100

    @parity(work="shared")
    def script(wrap):
        yield from trained(wrap(Net(forward, part=part_with(body))))

    assert script.split_calls == {"Net"}


def test_the_argument_is_cut_by_the_shares_of_the_call(parity, setup, tmp_path, monkeypatch):
    log, others = tmp_path / "ways", len(setup.devices) - 1

    def notes_its_rows(m, ids):
        with open(log, "a") as file:
            print(len(ids), file=file)
        return embedded(m, ids)

    @parity(work="shared")
    def script(wrap):
        model = wrap(Net(calls_it, part=part_with(notes_its_rows)))
        for each in (2, 1):
            rows = dict(enumerate([ROWS - each * others, *[each] * others]))
            monkeypatch.setattr(SplitCall, "deal", lambda call, rows=rows: rows)
            yield from trained(model, before_each=lambda step: log.write_text(""))

    assert sorted(map(int, log.read_text().split())) == [*[1] * others, ROWS - others]


def prepends_a_token(m, h):
    return m.f(torch.cat([m.token.expand(len(h), -1), h], 1)[:, 1:4].sin()).cos()


def looks_up_a_default_type(m, h):
    return m.f(h + m.table(m.types.expand(len(h), -1)).sum(1)).cos()


def counts_the_copies(m, h):
    copies = m.token.expand(len(h), -1)
    return m.f(h * copies).sin().cos() + copies.sum(0)


def returns_the_copies(m, h):
    m.f(h * (copies := m.token.expand(len(h), -1))).sin().cos()
    return copies


def expands_to_a_written_size(m, h):
    return m.f(h * m.token.expand(ROWS, -1)).sin().cos()


def expands_a_row_for_each_sample(m, h):
    return m.f(h * m.rows[: len(h)].expand(len(h), 3)).sin().cos()


def expands_all_the_rows(m, h):
    return m.f(h * m.rows.expand(-1, 3)).sin().cos()


ARE_REGIONS = prepends_a_token, looks_up_a_default_type
NEED_THE_WHOLE = counts_the_copies, returns_the_copies, expands_to_a_written_size
HAVE_ROWS = expands_a_row_for_each_sample, expands_all_the_rows


@pytest.mark.parametrize("body", [*ARE_REGIONS, *NEED_THE_WHOLE, *HAVE_ROWS])
def test_a_module_that_expands_a_tensor_to_the_size_of_the_batch(parity, setup, tmp_path, body):
    log = tmp_path / "ways"

    @parity
    def script(wrap):
        part = part_with(body)
        part.token, part.rows = (nn.Parameter(torch.randn(size)) for size in [(1, 3), (ROWS, 1)])
        part.types = nn.Buffer(torch.tensor([[1, 2]]))
        model = Net(lambda m, x: m.part(m.first(x)).roll(1, 0), first=mlp(), part=noted(part, log))
        wrap(model)
        for _ in range(STEADY + 2):
            log.write_text("")
            yield from train(model, lambda: score(model(torch.randn(ROWS, 4))), steps=1)

    assert script.split_calls == {"Net"}
    assert {*log.read_text().split()[1::2]} == {"native" if body in ARE_REGIONS else "view"}


def test_positions_that_are_as_many_as_the_samples_are_not_sharded(parity):
    def forward(m, x):
        h, positions = m.first(x), torch.arange(ROWS)
        bias = m.table((positions[:, None] - positions).abs().clamp(max=9)).sum(2)
        return h[:, :, None] * bias[None, :3] + m.other(positions // 2).sum(1)

    @parity
    def script(wrap):
        model = part_with(forward)
        model.first = mlp()
        wrap(model)
        yield from train(model, lambda: score(model(torch.randn(ROWS, 4))))

    assert not abreast.report(script.models[0]).to_dict()["gathers"]

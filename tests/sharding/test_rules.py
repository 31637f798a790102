"""What the rules are for: the common kinds of code give one device's numbers without a gather."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from abreast.sharding.placement import CONSTANT, DATA, Shard, place, shard_of
from abreast.sharding.torch_functions import functions
from tests.sharding.compare import compare
from tests.sharding.threads import on_replicas

B, T, D = 6, 4, 8
ROWS = Shard(0, 1, (4, 2))
SPLITS = [ROWS, Shard(0, 1, (1, 0, 5)), Shard(0, 2, (1, 2))]


def values(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def labels():
    return torch.tensor([-100, 3, 1, 0, -100, -100])


def run(function, shard=ROWS, **options):
    """`function(h, y, w)`, for a batch `h` with labels `y`, both sharded, and a weight `w`."""
    arguments = values(B, T, D), labels(), values(D, D)
    rows = tuple(max(size * shard.outer, 1) for size in shard.sizes)
    return compare(function, arguments, {0: shard, 1: shard, 2: CONSTANT}, rows, **options)


def heads(h):
    return h.view(len(h), -1, 2, D // 2).transpose(1, 2)


def assigned(h, index, value):
    h[index] = value
    return h


def filled_step_by_step(h, y, w):
    out = h.new_zeros(len(h), T, D)
    for step in range(T):
        out[:, step] = h[:, step] @ w
    return out


AS_WRITTEN = {
    "operators": lambda h, y, w: (1 - h) * w[0] / (2 ** h.detach()) + (h > 0) - y[:, None, None],
    "in place": lambda h, y, w: h.mul_(2).masked_fill_(h < 0, 1).clamp_(max=w[0].detach()),
    "templates": lambda h, y, w: (w.to(h), w.type_as(h), h.new_ones(3), torch.zeros_like(h)),
    "views": lambda h, y, w: heads(h).contiguous().flatten(0, 1).unflatten(0, (-1, 2)).mT,
    "time first": lambda h, y, w: F.linear(h.transpose(0, 1).reshape(-1, D), w).view(T, -1, D),
    "repeats": lambda h, y, w: h[:, None].expand(-1, 3, T, D).repeat(2, 1, 1, 1).movedim(0, 2),
    "beams": lambda h, y, w: h.repeat_interleave(3, dim=0).view(len(h), -1).squeeze(),
    "a new cache": lambda h, y, w: torch.cat([torch.tensor([], dtype=h.dtype), h], dim=-2),
    "cat along the batch": lambda h, y, w: torch.cat([h, 2 * h]),
    "pieces": lambda h, y, w: torch.stack([*h.chunk(2, -1), *h.split(4, dim=2)], 0).unbind(2),
    "rotation": lambda h, y, w: torch.cat((-h[..., 4:], h[..., :4]), dim=-1)[:, -1, None],
    "reductions": lambda h, y, w: (h.mean(-1, keepdim=True), h.sum(axis=(1, 2)), h.max(1).values),
    "keywords": lambda h, y, w: torch.softmax(input=torch.cumsum(h, axis=1), dim=-1),
    "norms": lambda h, y, w: F.rms_norm(F.layer_norm(h, (D,), w[0], w[1]), (D,)),
    "products": lambda h, y, w: torch.addmm(w[0], (h @ w @ h.mT @ h).view(-1, D), w),
    "einsum": lambda h, y, w: torch.einsum("btd,de,bse->tsb", h, w, h),
    "convolution": lambda h, y, w: F.max_pool1d(F.conv1d(h, w.view(8, T, 2)), 2),
    "resampling": lambda h, y, w: F.interpolate(F.pad(h, (1, 1), "reflect"), scale_factor=2),
    "lookups": lambda h, y, w: (F.embedding(y % D, w), w[y % D], F.one_hot(y % D, D)),
    "gather": lambda h, y, w: h.gather(2, h.argmax(2, keepdim=True)),
    "scatter": lambda h, y, w: h.scatter(2, h.argmin(2, keepdim=True), 1.0),
    "columns": lambda h, y, w: (h[:, [0, 2]], h[:, np.int64(1)], h[:, np.arange(2), range(2)]),
    "assignment": lambda h, y, w: assigned(h, (slice(None), 0), h[:, 1] * 2),
    "a number under a mask": lambda h, y, w: assigned(h, h < 0, 0),
}

WITHOUT_A_GATHER = {
    "sums": lambda h, y, w: (h.sum(), h.mean(0), h.var((0, 1)), h.std(), h.norm(), h.norm(1, 0)),
    "truth": lambda h, y, w: (h.isnan().any(), (h > -9).all(0), y.count_nonzero()),
    "loss": lambda h, y, w: F.cross_entropy(h[:, 0], y, w[0].detach().abs(), label_smoothing=0.1),
    "regression": lambda h, y, w: F.mse_loss(h, h.detach() ** 2, weight=h.abs()),
    "weighted l1": lambda h, y, w: F.l1_loss(h, h.detach() ** 2, weight=h.abs()),
    "contraction": lambda h, y, w: (h[:, 0].T @ h[:, 1], torch.einsum("btd,bte->de", h, h)),
    "a row assigned": lambda h, y, w: assigned(h, -2, w[:T]),
    "halves": lambda h, y, w: torch.cat([h, h * 2]).chunk(2),
    "one row": lambda h, y, w: h[1:2].squeeze(1),
    "broadcast": lambda h, y, w: torch.broadcast_tensors(h[:, :1], w[:T])[0],
    "unsqueeze in place": lambda h, y, w: (h * 2).unsqueeze_(0).transpose_(1, 2).squeeze_(),
    "graph": lambda h, y, w: h.new_zeros(3, D).index_add_(0, y % 3, h[:, 0]),
}

ONE_RUN = {
    "a mask": lambda h, y, w: h[y >= 0].mean(),
    "a mask assigned": lambda h, y, w: assigned(h, y >= 0, h[y >= 0] * 2),
    "last tokens": lambda h, y, w: h[torch.arange(len(h)), y % T],
    "last tokens assigned": lambda h, y, w: assigned(h, (torch.arange(len(h)), y % T), w[0]),
    "slices": lambda h, y, w: (h[:5], h[1::2], h.narrow(0, 2, 3), *h.split([1, 5])),
    "cache reordered": lambda h, y, w: h.index_select(0, torch.tensor([0, 3, 1, 2, 5, 5])),
}

WITH_ROWS = {
    "a loop": filled_step_by_step,
    "ties": lambda h, y, w: (h.round().max(), h.round().amin(0), h.logsumexp(0)),
    "attention": lambda h, y, w: F.scaled_dot_product_attention(
        heads(h), heads(h)[:, :1], heads(h)[:, 1:], h[:, None, :, :T], enable_gqa=True
    ),
    "a weight for each sample": lambda h, y, w: F.conv1d(
        h.reshape(1, -1, D), h[:, :, :2].repeat(1, 3, 1).reshape(-1, T, 2), groups=len(h)
    ),
    "fourier": lambda h, y, w: torch.fft.irfft(torch.view_as_complex(h.view(B, T, -1, 2))),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_common_op_runs_on_the_parts_as_it_is_written(name):
    home = run(AS_WRITTEN[name])
    assert (home.steps, home.as_written) == (0, True)
    assert isinstance(home.placements[-1], Shard)
    assert not any(run(AS_WRITTEN[name], shard).gathers for shard in SPLITS[1:])


@pytest.mark.parametrize(
    ("name", "splits"),
    [(name, SPLITS) for name in WITHOUT_A_GATHER]
    + [(name, SPLITS[:2]) for name in ONE_RUN]
    + [(name, SPLITS[:1]) for name in WITH_ROWS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_op_across_the_batch_needs_no_gather(name, splits):
    for shard in SPLITS:
        home = run((WITHOUT_A_GATHER | ONE_RUN | WITH_ROWS)[name], shard)
        assert shard not in splits or not home.gathers


def test_an_op_that_mixes_rows_is_gathered():
    assert run(lambda h, y, w: h.softmax(0)).gathers == values(B, T, D).nbytes
    assert run(lambda h, y, w: h[torch.tensor([5, 0, 1])]).gathers


def test_a_new_function_of_linalg_does_not_get_the_rule_of_its_namesake(monkeypatch):
    monkeypatch.setattr(torch.linalg, "polar", lambda matrix: matrix, raising=False)
    assert {*functions("polar")} == {torch.polar}
    assert {*functions("linalg.polar")} == {torch.linalg.polar}


HEAVY = {
    "linear": lambda h, w: F.linear(h, w),
    "matmul": lambda h, w: h @ w,
    "weight first": lambda h, w: w @ h.mT,
    "einsum": lambda h, w: torch.einsum("de,btd->bte", w, h),
    "convolution": lambda h, w: F.conv1d(h, w.view(8, T, 2)),
    "attention": lambda h, w: F.scaled_dot_product_attention(heads(h), heads(h), heads(h)),
    "embedding": lambda h, w: F.embedding(h.argmax(2), w),
    "loss": lambda h, w: F.mse_loss(h, h.detach() * 2, reduction="none"),
    "cell": lambda h, w: torch.rnn_tanh_cell(h[:, 0], h[:, 1], w, w.T),
    "layer": lambda h, w: torch.rnn_tanh(
        h, h[None, :, 0], [w, w], False, 1, 0.0, True, False, True
    ),
}


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_op_shards_a_whole_batch(name):
    home = compare(HEAVY[name], (values(B, T, D), values(D, D)), {1: CONSTANT}, (4, 2))
    assert (home.placements[0], home.gathers) == (ROWS, 0)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("packs", [False, True])
def test_recurrent_layers_share_their_sequences(kind, packs):
    weights = [*kind(D, 3, 2, bidirectional=True).double().parameters()]
    kernel = getattr(torch, kind.__name__.lower())

    def forward(x, state, weights):
        state = (state, state * 2) if kind is torch.nn.LSTM else state
        if not packs:
            return kernel(x, state, weights, True, 2, 0.0, True, True, False)
        packed = pack_padded_sequence(x, torch.tensor([4, 4, 3, 2, 1, 1]))
        return kernel(packed.data, packed.batch_sizes, state, weights, True, 2, 0.0, True, True)

    home = compare(forward, (values(T, B, D), values(4, B, 3), weights), {}, (3, 2, 1))
    # The packed results were gathered, so they had been shared.
    assert home.gathers if packs else home.placements[0] == Shard(1, 1, (3, 2, 1))


def test_the_images_of_a_list_go_to_the_replicas_in_turn():
    def forward(images, w):
        return torch.cat([F.conv2d(image[None], w).mean((2, 3)) for image in images])

    images = [values(2, 4 + at, 5) for at in range(4)]
    home = compare(forward, (images, values(3, 2, 2, 2)), {4: CONSTANT}, (2, 2))
    assert (home.placements, home.gathers) == ([Shard(0, 2, (1, 1))], 0)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_shares_one_long_sample(is_causal):
    def forward(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=is_causal, enable_gqa=True)

    tokens = Shard(2, 1, (4, 3))
    home = compare(
        forward, (values(1, 6, 7, 4), values(1, 3, 7, 4)), {0: tokens, 1: tokens}, (1, 1)
    )
    assert home.placements == [tokens]


def test_grouped_experts_share_their_rows():
    def forward(x, weights):
        return F.grouped_mm(x, weights, offs=torch.tensor([1, 1, 6], dtype=torch.int32))

    arguments = values(B, D, dtype=torch.float32), values(3, D, D, dtype=torch.float32)
    assert compare(forward, arguments, {1: CONSTANT}, (4, 2)).placements == [ROWS]


def test_a_variance_does_not_cancel():
    home = compare(torch.var, (values(B, D, dtype=torch.float32) + 1000,), {0: ROWS}, (4, 2))
    assert not home.gathers


def test_half_precision_is_added_up_in_single():
    large = torch.full((B, 1000), 200.0, dtype=torch.float16)
    function = lambda x: (x.mean(), F.l1_loss(x, x * 0))  # noqa: E731
    home = compare(function, (large,), {0: ROWS}, (4, 2), gradients=False)
    assert [float(x) for x in home.results] == [200, 200]


@pytest.mark.parametrize("name", ["sums", "loss", "contraction"])
def test_a_join_has_one_devices_type_under_autocast(name):
    def forward(h, y, w):
        with torch.autocast("cpu", torch.bfloat16):
            return WITHOUT_A_GATHER[name](h.float() @ w.float(), y, w.float())

    assert not run(forward, gradients=False).gathers


def test_a_loss_with_nothing_to_score_is_one_devices():
    assert run(lambda h, y, w: F.cross_entropy(h[:, 0], y * 0 - 100)).results[0].isnan()


def test_a_loss_takes_one_join():
    assert run(lambda h, y, w: F.cross_entropy(h[:, 0], y)).steps == 1


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, torch.Tensor.flatten])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "viewed",
    [
        lambda x: x,
        lambda x: x.transpose(0, 1),
        lambda x: x.mT,
        lambda x: x[..., :1],
        lambda x: x[..., :2].transpose(0, 1),
        lambda x: x[None],
    ],
)
def test_a_part_of_one_row_is_copied_just_where_the_whole_would_be(copy, dim, viewed):
    def forward(x):
        copy(viewed(x)).zero_()
        return x

    for shape in ((3, 3, D), (3, 1, D) if dim == 0 else (1, 3, D)):
        assert not compare(forward, (values(*shape),), {0: Shard(dim, 1, (1, 2))}, (1, 2)).gathers


def test_a_constant_with_the_batchs_size_is_a_shard_once_something_is():
    def forward(view):
        with view:
            before = torch.zeros(B, D)
            F.linear(place(torch.ones(B, D), DATA), torch.ones(D, D))
            after = [torch.zeros(B, D), torch.full((B, 2), 3), torch.ones(B), torch.ones(D, B)]
        return [shard_of(x) for x in (before, *after)]

    assert on_replicas(forward, (4, 2)) == [[None, ROWS, ROWS, None, None]] * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda h, w: h + torch.ones(4, T, D),
        lambda h, w: h.view(4, T, D),
        lambda h, w: h[:, 0].T @ w[:4],
        lambda h, w: h[torch.tensor([0, B])],
        lambda h, w: F.cross_entropy(h[:, 0], torch.zeros(4, dtype=torch.long)),
    ],
)
def test_a_size_that_fits_only_a_part_is_an_error(mistake):
    def forward(view):
        h = place(ROWS.take(values(B, T, D), view.rank), ROWS)
        with view, pytest.raises((RuntimeError, IndexError, ValueError)):
            mistake(h, torch.ones(D, D, dtype=h.dtype))

    on_replicas(forward, (4, 2))

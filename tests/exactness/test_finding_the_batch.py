"""The batch is found in any dimension and any container, with no annotation."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import distributions, nn

from tests.support.training import Net, mlp, score, train


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_state_is_carried_along_its_own_dimension(parity, kind, batch_first):
    def forward(m, x, state):
        output, state = m.rnn(m.f(x), state)
        return output, state

    @parity
    def script(wrap):
        model, state = wrap(Net(forward, f=mlp(), rnn=kind(3, 6, 2, batch_first=batch_first))), None
        for _ in range(4):
            output, state = model(torch.randn(6, 6, 4), state)  # Every size coincides.
            score(output).backward(retain_graph=True)
            yield output, state


def test_sequence_first_attention_with_masks(parity):
    def forward(m, x, causal, padding):
        return m.layer(m.f(x), src_mask=causal, src_key_padding_mask=padding)

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(4, 4), layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0)))
        for length, rows in ((7, 7), (7, 7), (5, 9), (9, 6)):
            causal = torch.ones(length, length).triu(1).bool()
            padding = torch.arange(length) > torch.randint(length, (rows, 1))
            x = torch.randn(length, rows, 4)
            yield from train(model, lambda a=(x, causal, padding): score(model(*a)), steps=1)


def test_a_table_as_long_as_the_batch_and_a_scalar_stay_whole(parity):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x, table, gain: (m.f(x) @ table.T).softmax(1) * gain, f=mlp()))
        for rows in (6, 6, 9):
            table, gain = torch.randn(6, 3, requires_grad=True), torch.randn((), requires_grad=True)
            score(model(torch.randn(rows, 4), table, gain=gain)).backward()
            yield table.grad, gain.grad


OUTPUTS = {
    "flattened": lambda h: h.flatten(0, 1),
    "time-major and flattened": lambda h: h.transpose(0, 1).reshape(-1, 3),
    "transposed": lambda h: h.permute(2, 1, 0),
    "stacked": lambda h: torch.stack([h, h.sin()]),
    "repeated rows": lambda h: h.repeat_interleave(2, 0),
    "tiled": lambda h: torch.cat([h, h.cos()]),
    "chosen by a mask": lambda h: h[h[..., 0] > 0],
    "last steps": lambda h: h[torch.arange(len(h)), h[..., 0].argmax(1)],
    "squeezed": lambda h: h[:, :1, :1].squeeze(),
    "viewed by size": lambda h: h.view(h.size(0), -1),
    "sample by sample": lambda h: torch.stack([row.sum(0) for row in h]),
}


@pytest.mark.parametrize("shape", OUTPUTS)
def test_outputs_of_any_shape(parity, shape):
    @parity
    def script(wrap):
        model = wrap(Net(lambda m, x: m.reshape(m.f(x)), f=mlp(), reshape=OUTPUTS[shape]))
        for rows, length in ((12, 5), (12, 5), (14, 2)):
            output = model(torch.randn(rows, length, 4))
            score(output).backward()
            yield output

    assert script.split_calls == {"Net"}


def test_lists_stay_with_their_rows(parity):
    def forward(m, x, captions, lengths, weights):
        given = [[len(text), count] for text, count in zip(captions, lengths, strict=True)]
        scale = x.new_tensor(given).sum(1) * torch.from_numpy(weights).to(x.device)
        return m.f(x) * scale[:, None], [text.upper() for text in captions]

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp()))
        for rows in (7, 7, 11):
            captions = ["ab" * row for row in range(rows)]
            yield model(torch.randn(rows, 4), captions, tuple(range(rows)), np.random.rand(rows))

    assert script.split_calls == {"Net"}


def test_images_of_different_sizes_with_their_targets(parity):
    def detect(m, images, targets):
        found = [m.f(image).mean(0) for image in images]
        errors = [(t["boxes"] - f).square().sum() for f, t in zip(found, targets, strict=True)]
        return {"loss": torch.stack(errors).mean(), "found": [{"box": box} for box in found]}

    @parity
    def script(wrap):
        model = wrap(Net(detect, f=mlp()))
        for rows in (7, 7, 9):
            images = [torch.randn(6 + row, 4) for row in range(rows)]
            output = model(images, [{"boxes": torch.randn(row % 3, 3)} for row in range(rows)])
            (output["loss"] + output["found"][-1]["box"].sum()).backward()
            yield output

    assert script.split_calls == {"Net"}


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    first: torch.Tensor
    second: torch.Tensor
    label: str = "kept"


class Attributes(dict):
    __getattr__ = dict.__getitem__


def by_key(make):
    return lambda a, b: make({"first": a, "second": b}), lambda c: (c["first"], c["second"])


CONTAINERS = {
    "dict": by_key(dict),
    "ordered dict": by_key(collections.OrderedDict),
    "default dict": by_key(lambda items: collections.defaultdict(list, items)),
    "user dict": by_key(collections.UserDict),
    "dict with attributes": by_key(Attributes),
    "named tuple": (Pair, tuple),
    "dataclass": (Record, lambda c: (c.first, c.second)),
    "deque": (lambda *both: collections.deque(both), tuple),
    "nested": (lambda a, b: [{"k": (a, None)}, [b]], lambda c: (c[0]["k"][0], c[1][0])),
    "distribution": (
        lambda a, b: distributions.Independent(distributions.Normal(a, b.exp()), 1),
        lambda c: (c.mean, c.stddev),
    ),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_keep_their_type_in_and_out(parity, kind):
    make, read = CONTAINERS[kind]

    @parity
    def script(wrap):
        model = wrap(Net(lambda m, *, given: make(*map(m.f, read(given))), f=mlp()))
        for _ in range(3):
            output = model(given=make(torch.randn(13, 4), torch.randn(13, 4)))
            sum(map(score, read(output))).backward()
            yield type(output), read(output)

    assert script.split_calls == {"Net"}

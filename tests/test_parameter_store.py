"""The buckets that a pool's store lays a model's weights out in."""

import io

import torch
from torch import nn

import abreast
from abreast.api import lookup
from abreast.transport import buckets
from abreast.transport.groups import Group
from tests.support.training import mlp


def test_bert_base_has_about_as_many_buckets_as_under_ddp():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(768, 12, 3072)
        model = nn.Sequential(nn.Embedding(30522, 768), *[layer] * 12)
    weights = [weight for part in model for weight in part.parameters()]
    limit = buckets.bucket_bytes(sum(weight.nbytes for weight in weights))
    found = buckets.partition(weights, range(len(weights)), limit)
    assert 12 <= len(found) <= 16  # DDP has 14.
    assert sorted(at for bucket in found for at in bucket) == [*range(len(weights))]


def test_small_tensors_between_large_ones_share_a_bucket():
    weights = [torch.empty(size) for size in (100, 2, 100, 2, 100, 2)]
    assert buckets.partition(weights, range(6), 256) == [[0], [1, 3, 5], [2], [4]]


class Backwards(nn.Sequential):
    """Uses its weights in another order than it lists them."""

    def forward(self, x):
        for part in reversed(self):
            x = part(x)
        return x


def test_evaluation_and_a_change_of_structure_reuse_the_buckets_of_training(monkeypatch):
    monkeypatch.setenv("ABREAST_TRANSPORT", "gloo")
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 200)
    model = Backwards(*(nn.Linear(4, 4) for _ in range(5)))
    abreast.parallelize(model, "cpu*2", shares=[1, 1], strict=True)
    x, started, start = torch.randn(6, 4), [], Group.start
    monkeypatch.setattr(Group, "start", lambda *a: started.append(a[1]) or start(*a))
    model(x), model(x)
    assert started.count("broadcast") > 2
    started.clear()
    with torch.no_grad():
        model.eval()(x)
    model.append(nn.Identity()).train()(x)
    assert lookup(model).ledger.records["Backwards"].split_calls == 4
    assert "broadcast" not in started


def test_a_layer_that_is_saved_alone_makes_a_small_file():
    model = abreast.parallelize(nn.Sequential(mlp(), nn.Linear(3, 50_000)), "cpu*2", shares=[1, 1])
    model(torch.randn(6, 4)).sum().backward()
    assert lookup(model).ledger.records["Sequential"].split_calls == 1
    torch.save(model[0].state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < model[1].weight.nbytes / 20

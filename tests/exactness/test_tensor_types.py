"""Tensors that are more than their values: subclasses, quantised and sparse weights, masks.

The classes here are strangers to abreast. `tests/integrations/test_tensor_libraries.py` has the
real libraries.
"""

import copy
from decimal import Decimal
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.support.training import Net, mlp, score, train

aten = torch.ops.aten
VIEWS = (aten.detach.default, aten.t.default)


def rounded(x, scale):
    return (x / scale).round() * scale


class Packed(Tensor):
    """A wrapper around int8 codes, which takes over at the level of operators."""

    def __new__(cls, codes, scale, mode="weights", uses=None):
        self = Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=scale.dtype, device=codes.device
        )
        self.codes, self.scale, self.mode, self.uses = codes, scale, mode, uses
        return self

    @classmethod
    def random(cls, *shape, **options):
        codes = torch.randint(-127, 128, shape, dtype=torch.int8)
        return nn.Parameter(cls(codes, torch.rand(()) / 100, **options), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        self = next(x for x in args if isinstance(x, Packed))
        if op in VIEWS:
            return cls(op(self.codes), self.scale, self.mode, self.uses)
        if self.uses is not None:
            self.uses.add_(1)
        if op is aten.mm.default and self.mode == "all":  # One scale for all rows, both ways.
            args = rounded(args[0], args[0].abs().max() / 7), args[1]
        return op(*[x.codes * x.scale if x is self else x for x in args], **(kwargs or {}))


class Dynamic(Packed):
    """Takes over `linear` itself, as torchao's do, and scales by the largest activation."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            x, self = args
            coarse = x + (rounded(x, x.abs().max() / 7) - x).detach()
            return coarse @ (self.codes * self.scale).T
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Tagged(Tensor):
    """Gives each result its first operand's whole `__dict__`, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        source = next((x for x in args if isinstance(x, Tagged)), None)
        if isinstance(result, Tagged) and source is not None:
            result.__dict__ = {**vars(source), "ops": getattr(source, "ops", 0) + 1}
        return result

    def new_empty(self, size):
        raise NotImplementedError


def tagged(rows=12, requires_grad=False):
    x = torch.randn(rows, 4).as_subclass(Tagged).requires_grad_(requires_grad)
    x.meta = {"spacing": torch.rand(rows, 1), "names": [f"scan {at}" for at in range(rows)]}
    return x


def adapted(m, x):
    hidden = m.f(x)
    return m.g((F.linear(hidden, m.w) + hidden).tanh())


def steps(model, count=4, between=lambda step: None):
    """Train with activations that grow and shrink, and yield no weight that is not plain."""
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.1)
    for step in range(count):
        between(step)
        x = torch.randn(12, 4)
        x[step * 5 % 12] *= 9
        yield from train(model, lambda: score(model(x)), steps=1, optimizer=optimizer)  # noqa: B023


def facts(run):
    return abreast.report(run.models[0]).to_dict()


def holding(w, function=adapted):
    """Make a model that has `w` as a plain attribute, which `parity` does not try to copy."""
    model = Net(function, f=mlp(4, 4), g=mlp())
    vars(model)["w"] = w
    return model


@pytest.mark.parametrize(("mode", "kernels"), [("weights", ["linear(Packed)"]), ("all", [])])
def test_a_wrapper_runs_on_parts_only_if_it_keeps_rows_apart(parity, mode, kernels):
    @parity
    def script(wrap):
        yield from steps(wrap(holding(Packed.random(4, 4, mode=mode))))

    assert script.split_calls == {"Net"}
    assert facts(script)["shared_kernels"] == kernels


def test_a_wrapper_is_followed_when_the_script_changes_it(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(holding(Packed.random(4, 4), lambda m, x: recomputed(m, x)))
        changes = {
            2: lambda: model.w.codes.data.neg_(),
            3: lambda: setattr(model.w, "scale", model.w.scale * 2),
            4: lambda: setattr(model.w, "mode", "all"),
            5: lambda: vars(model).update(w=Packed.random(4, 4)),
        }
        yield from steps(model, 7, lambda step: changes.get(step, list)())

    assert script.split_calls == {"Net"}


def recomputed(m, x):
    return checkpoint(adapted, m, x, use_reentrant=False)


def test_a_subclass_with_a_torch_function_sees_the_whole_batch(parity):
    @parity
    def script(wrap):
        yield from steps(wrap(holding(Dynamic.random(4, 4))))

    assert script.split_calls == {"Net"}
    assert facts(script)["gathers"] == []


def test_a_wrapper_that_writes_to_itself_is_refused(parity):
    @parity(work="shared", warns="whose class changes it in each op")
    def script(wrap):
        model = wrap(holding(Packed.random(4, 4, uses=torch.zeros(()))))
        for loss in steps(model):
            yield loss, model.w.uses


class Observing(Packed):
    """Notes the largest activation, as a quantiser does while it is being calibrated."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten.linear.default or op is aten.mm.default:
            args[1].mode.append(args[0].abs().max().item())
        return super().__torch_dispatch__(op, types, args, kwargs)


def test_a_wrapper_that_keeps_statistics_sees_each_whole_batch_once(parity):
    @parity
    def script(wrap):
        model = wrap(holding(Observing.random(4, 4, mode=[])))
        for rows in 12, 12, 18:
            with torch.no_grad():
                yield model(torch.randn(rows, 4)), [*model.w.mode]

    assert script.split_calls == {"Net"}


def test_a_bias_that_is_cast_in_place_inside_a_checkpoint(parity):
    def layer(m, x):  # A 4-bit layer of bitsandbytes does this in its first call.
        if m.shift.dtype != x.dtype:
            m.shift.data = m.shift.data.to(x.dtype)
        return m.g(m.f(x) * m.shift)

    @parity
    def script(wrap):
        model = Net(lambda m, x: checkpoint(layer, m, x, use_reentrant=False), f=mlp(4, 4), g=mlp())
        model.shift = nn.Parameter(torch.randn(4, dtype=torch.float32), requires_grad=False)
        yield from steps(wrap(model), 3)

    assert script.split_calls == {"Net"}


def test_packed_weights_travel_once(parity):
    moved = []

    @parity
    def script(wrap):
        def forward(m, x):
            m.codes.data = m.again  # As an 8-bit layer of bitsandbytes does.
            wide = F.linear(m.f(x).repeat(1, 64), m.w)
            return m.g(wide @ (m.codes / 100))

        model = holding(Dynamic.random(256, 256), forward)
        model.codes = nn.Parameter(torch.randint(-9, 9, (256, 4), dtype=torch.int8), False)
        model.again = model.codes.data
        for loss in steps(wrap(model), 5):
            moved.append(parity.bytes_moved(model))
            yield loss

    workers = len(facts(script)["devices"]) - 1
    assert script.split_calls == {"Net"}
    if parity.setup.transport != "shared":
        assert moved[-1] - moved[-2] < workers * 256 * 256 / 8
        assert moved[-1] < workers * 256 * 256 * 2


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer(parity, layout):
    if parity.setup.home.type != "cpu" and layout is torch.sparse_csr:
        pytest.skip("pretend GPUs have no kernels for this layout")

    def links():
        return torch.randn(4, 4).relu().to_sparse(layout=layout)

    @parity
    def script(wrap):
        model = Net(lambda m, x: m.g(torch.sparse.mm(m.links, m.f(x).T).T), f=mlp(4, 4), g=mlp())
        model.register_buffer("links", links())
        changes = {
            1: lambda: model.links.values().data.mul_(2),
            2: lambda: model.links.add_(links()),
            3: lambda: setattr(model, "links", links()),
        }
        yield from steps(wrap(model), 5, lambda step: changes.get(step, list)())

    assert script.split_calls == {"Net"}
    assert facts(script)["gathers"] == []


def test_a_sparse_buffer_that_forward_changes_is_refused(parity):
    def forward(m, x):
        return m.g(torch.sparse.mm(m.w.mul_(0.9), m.f(x).T).T)

    @parity(work="shared", warns="changes a sparse or quantised weight in place")
    def script(wrap):
        yield from steps(wrap(holding(torch.eye(4).to_sparse(), forward)))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        if not hasattr(self.weight, "mask"):
            return F.linear(x, self.weight)
        return F.linear(x, self.weight * self.weight.mask * self.weight.settings.gain)


def test_a_mask_that_hangs_on_a_weight(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(nn.Sequential(mlp(4, 4), Masked(), mlp()))
        weight = model[1].weight
        changes = {
            1: lambda: vars(weight).update(mask=torch.ones(4, 4), settings=SimpleNamespace(gain=1)),
            5: lambda: weight.mask.data.bernoulli_(),
            6: lambda: setattr(weight.settings, "gain", 3),
            7: lambda: setattr(weight, "mask", torch.rand(4, 4)),
            8: lambda: delattr(weight, "mask"),
        }
        yield from steps(model, 10, lambda step: changes.get(step, list)())

    (call,) = [each for each in facts(script)["calls"] if each["split_calls"]]
    assert call["split_calls"] == call["calls"] == 10


class Counted(nn.Parameter):
    """A trained weight with a method, and with state that the forward changes."""

    def scaled(self):
        self.uses += 1
        self.history = self.history * 0.5 + self.detach().mean()
        return self * self.history / self.uses


def test_a_trained_weight_keeps_its_class_and_its_state(parity):
    @parity
    def script(wrap):
        model = Net(lambda m, x: m.g(m.f(x) @ m.w.scaled()), f=mlp(4, 4), g=mlp())
        model.w = Counted(torch.randn(4, 4))
        model.w.uses, model.w.history = 0, torch.ones(())
        for loss in steps(wrap(model)):
            yield loss, model.w.uses, model.w.history

    assert script.split_calls == {"Net"}


def test_an_argument_with_metadata(parity):
    def forward(m, x):
        hidden = m.f(x) * x.meta["spacing"]
        centred = (hidden.T - hidden.mean(0)[:, None]).T  # Each result has another placement.
        return m.g(centred), centred.sum(0), len(x.meta["names"])

    @parity
    def script(wrap):
        model = wrap(Net(forward, f=mlp(4, 4).append(nn.BatchNorm1d(4)), g=mlp()))
        for step in range(4):
            x = tagged(requires_grad=step > 1)
            output, total, count = model(x)
            (score(output) + total.square().sum()).backward()
            yield output, total, count, x.grad, type(output), output.ops, output.meta is x.meta

    assert script.split_calls == {"Net"}
    assert facts(script)["gathers"] == []


def test_a_forward_that_changes_the_metadata_is_refused(parity):
    def forward(m, x):
        x.meta["names"].pop()
        x.visits = getattr(x, "visits", 0) + 1
        return m.f(x)

    @parity(work="shared", warns="that it was given")
    def script(wrap):
        model, x = wrap(Net(forward, f=mlp())), tagged()
        for _ in range(3):
            yield model(x), x.visits, copy.copy(x.meta["names"])


class Blind(Tensor):
    """Switches every mode off for each op, so that the view sees nothing of it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return func(*args, **(kwargs or {}))


def test_a_subclass_that_hides_its_ops_gets_the_whole_batch(parity):
    def peak(_, x):
        return x * max(x.as_subclass(Blind).tolist())[0]

    @parity(work="shared")
    def script(wrap):
        yield from steps(wrap(nn.Sequential(mlp(4, 4), Net(peak), mlp())))

    assert script.split_calls == {"Sequential"}


def test_a_tokenizers_output_as_one_argument(parity):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenize = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")

    def forward(m, batch, gain):
        last = batch.word_to_tokens(11, 1).start  # Only the tokenizer's own objects know this.
        return m.f(m.table(batch["input_ids"])[:, last]) * float(gain), batch

    @parity
    def script(wrap):
        model = wrap(Net(forward, table=nn.Embedding(3, 4), f=mlp()))
        for step in range(3):
            texts = [[" ".join("a" * (step + 1)), "b a"], ["b", "a b b"]][::-1] * 6
            batch = tokenize(texts, is_split_into_words=True, padding=True, return_tensors="pt")
            output, same = model(batch.to(parity.setup.home), Decimal(step + 1) / 4)
            score(output).backward()
            yield output, same is batch

    assert script.split_calls == {"Net"}


def test_a_forward_that_changes_an_opaque_argument_is_refused(parity):
    def forward(m, x, log):
        log.append(len(log))
        return m.f(x) * len(log)

    @parity(work="shared", warns="changes a bytearray that it was given")
    def script(wrap):
        model, log = wrap(Net(forward, f=mlp())), bytearray()
        for _ in range(3):
            yield model(torch.randn(12, 4), log), bytes(log)

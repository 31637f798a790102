"""What a steady step asks of the host must not grow unnoticed. `benchmarks.counts` has the method.

The pins hold for the releases of torch and Python that the `dev` extra is tested on. After a change
that is meant to move them, copy the new counts from the failure's message.
"""

import pytest
import torch
import transformers as hf
from torch import nn

import abreast
from benchmarks.counts import StepCounts, count, count_split, count_training
from benchmarks.workloads import CLASSES, THIN_WORKLOADS

_TEXT = {"vocab_size": 100, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_IMAGES = {"embedding_size": 4, "hidden_sizes": [16, 16], "depths": [1, 1]}
SHALLOW = {
    "BERT": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(num_hidden_layers=3, num_labels=CLASSES, **_TEXT)
    ),
    "Llama, padded": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=4, **_TEXT)),
    "ResNet-50": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(num_labels=CLASSES, **_IMAGES)
    ),
}
"""The benchmarks' thin models with only a few layers, since the profilers are slow."""

PINNED = {
    "BERT": StepCounts(3768, 113, 31, 5, 5, 5),
    "Llama, padded": StepCounts(8206, 182, 47, 5, 5, 5),
    "ResNet-50": StepCounts(4690, 391, 211, 23, 5, 5),
}
"""Beyond a plain step on home's rows, so that a new release of Transformers moves them little."""
SLACK = 1.15, 1.1, 1.1, 1, 1, 1
"""A factor for each count. On a busy machine a wait polls more often, which adds Python calls."""


@pytest.fixture(autouse=True)
def _on_the_transport_of_gpus(monkeypatch):
    monkeypatch.setenv("ABREAST_TRANSPORT", "collective")


@pytest.mark.parametrize("name", PINNED)
def test_a_steady_step(name):
    job = THIN_WORKLOADS[name]._replace(model=SHALLOW[name])
    plain, _ = count_training(job, lambda model: model)
    added = StepCounts(*map(int.__sub__, count_split(job), plain))
    rows = zip(StepCounts._fields, added, PINNED[name], SLACK, strict=True)
    grown = [field for field, now, pinned, slack in rows if now > pinned * slack]
    assert not grown, f"{name} now takes StepCounts{tuple(added)}"


class OneForEach(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, xs):
        return [self.layer(x).tanh() for x in xs]


class Unrolled(OneForEach):
    def forward(self, xs):
        states = [0]
        for x in xs:
            states.append(self.layer(x + states[-1]).tanh())
        return states[1:]


class Unbound(OneForEach):
    def forward(self, xs):
        return self.layer(torch.stack(xs, 1)).unbind(1)


@pytest.mark.parametrize("kind", [OneForEach, Unrolled, Unbound])
def test_the_cost_of_a_list_of_inputs_is_linear_in_its_length(kind):
    def counts_for(length):
        model = abreast.parallelize(kind(), "cpu*2", shares=[1, 1], strict=True)

        def step():
            xs = torch.randn(6, length, 4, requires_grad=True).sin().unbind(1)
            loss = sum(output.sum() for output in model(xs))
            torch.autograd.grad(loss, xs, retain_graph=True)
            loss.backward()

        for _ in range(4):
            step()
        counts, (top, *_) = count(step), abreast.report(model).to_dict()["calls"]
        assert top["split_calls"] == top["calls"]
        return counts

    few, many = counts_for(5), counts_for(50)
    assert (many.collectives, many.messages) == (few.collectives, few.messages)
    assert many.python_calls < 10 * few.python_calls
    assert many.torch_ops < 10 * few.torch_ops

"""A forward that asks Accelerate for its state, which only the script's process has set up."""

import pytest
import torch
import transformers as hf
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import reduce

from tests.support.training import Net, mlp, score, train

pytestmark = pytest.mark.frameworks


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_detr(parity):
    backbone = {"hidden_sizes": [8, 8], "depths": [1, 1], "out_features": ["stage2"]}
    sizes = {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = hf.DetrConfig(
        backbone_config=hf.ResNetConfig(embedding_size=8, **backbone),
        **{"d_model": 32, "num_queries": 4, "num_labels": 3, "dropout": 0.0, **sizes},
    )

    def objects(count):
        return {"class_labels": torch.randint(3, (count,)), "boxes": 0.3 + torch.rand(count, 4) / 4}

    @parity(tolerance=1e-5, work="shared")
    def script(wrap):
        PartialState(cpu=True)
        model = wrap(hf.DetrForObjectDetection(config))

        def loss():
            labels = [objects(int(count)) for count in torch.randint(1, 4, (6,))]
            return model(torch.randn(6, 3, 32, 32), labels=labels).loss / 100

        yield from train(model, loss)

    assert script.split_calls == {"DetrForObjectDetection"}


def test_state_that_is_set_up_after_the_first_calls(parity):
    def forward(m, x):
        loss = m.f(x).square().mean()
        if PartialState._shared_state:
            loss = reduce(loss) * (1 + PartialState().num_processes)
        if AcceleratorState._shared_state:
            loss = loss * len(AcceleratorState().mixed_precision)
        return loss

    @parity
    def script(wrap):
        AcceleratorState._reset_state(reset_partial_state=True)
        model = wrap(Net(forward, f=mlp()))
        for set_up in dict, PartialState, Accelerator:
            set_up(cpu=True)
            yield from train(model)

    assert script.split_calls == {"Net"}


def test_state_that_cannot_be_sent_is_named_and_changes_no_number(parity):
    def forward(m, x):
        state = GradientState()
        return m.f(x) * (state.num_steps + state.sync_gradients)

    # This state refers to the loader, so it cannot be sent.
    @parity(warns=r"can read `GradientState._shared_state`", work="shared")
    def script(wrap):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        loader = torch.utils.data.DataLoader(torch.randn(120, 4), 12)
        model, loader = accelerator.prepare(wrap(Net(forward, f=mlp())), loader)
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := score(model(x)))
            yield loss

    assert "Net.f" in script.split_calls

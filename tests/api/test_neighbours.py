"""Other libraries take a parallelized model for the plain one that it looks like."""

import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

from tests.exactness.test_transformers import gpt2, text
from tests.support.training import mlp, train


def test_safetensors_and_save_pretrained(parity, tmp_path):
    @parity(tolerance=1e-5)
    def script(wrap):
        model = wrap(gpt2().eval())
        yield from train(model, lambda: model(**text(12, 6)).loss, steps=2)
        model.save_pretrained(tmp_path)
        safetensors.torch.save_model(model, tmp_path / "plain.safetensors")
        loaded = type(model).from_pretrained(tmp_path)
        yield loaded.state_dict(), safetensors.torch.load_file(tmp_path / "plain.safetensors")
        safetensors.torch.load_model(model, tmp_path / "plain.safetensors")
        yield model(**text(12, 6)).loss


def test_an_averaged_model(parity):
    @parity(work="shared")
    def script(wrap):
        model = wrap(nn.Sequential(mlp(), nn.BatchNorm1d(3)))
        average = swa_utils.AveragedModel(model)
        for _ in train(model):
            average.update_parameters(model)
        swa_utils.update_bn(torch.randn(3, 13, 4), wrap(average))
        yield average.eval()(torch.randn(13, 4))

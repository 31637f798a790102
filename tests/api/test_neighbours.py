"""Other libraries take a parallelized model for the plain one that it looks like."""

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.optim import swa_utils

from tests.exactness.test_transformers import gpt2, text
from tests.support.training import mlp, train


@pytest.mark.parametrize("gpus", [0, 2], ids=["as it is", "under torch's DataParallel"])
def test_hugging_faces_trainer(parity, tmp_path, gpus):
    @parity(tolerance=1e-5, work="shared")
    def script(wrap):
        model, rows = wrap(gpt2(), exact_random=True), text(24, 6)
        settings = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=6,
            num_train_epochs=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            optim="sgd",
            learning_rate=0.1,
        )
        if gpus:
            settings._n_gpu = gpus
        samples = [{key: value[row] for key, value in rows.items()} for row in range(24)]
        trainer = transformers.Trainer(model, settings, train_dataset=samples)
        yield trainer.train().training_loss, trainer.evaluate(samples)["eval_loss"]

    assert script.split_calls == {"GPT2LMHeadModel"}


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

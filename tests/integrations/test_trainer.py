"""Hugging Face's Trainer on CPU replicas. `test_on_two_gpus.py` has the batch and the GPUs."""

import dataclasses

import pytest
import torch
import transformers as hf
from torch import nn

import abreast
from abreast.integrations import transformers as integration
from abreast.integrations.trl import follow_batch_size
from tests.exactness.test_transformers import gpt2, text


def arguments(folder, kind=hf.TrainingArguments):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    steps = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    return kind(folder, per_device_train_batch_size=6, use_cpu=True, **steps, **quiet)


def samples():
    rows = text(24, 6)
    return [{key: value[row] for key, value in rows.items()} for row in range(24)]


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_loss_is_not_scaled_by_the_gpus_that_trainer_counts(parity, tmp_path, gpus):
    @parity(tolerance=1e-5, work="shared")
    def script(wrap):
        model, args, rows = wrap(gpt2(), exact_random=True), arguments(tmp_path), samples()
        if parity.is_split(model):  # The reference is one device's.
            args._n_gpu = gpus
        trainer = hf.Trainer(model, args, train_dataset=rows)
        yield trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]

    assert script.split_calls == {"GPT2LMHeadModel"}


def test_a_plain_models_trainer_is_left_alone(tmp_path):
    elsewhere, args = abreast.parallelize(nn.Linear(2, 2), "cpu"), arguments(tmp_path)
    args._n_gpu = 2
    trainer = hf.Trainer(gpt2(), args)
    assert (trainer.args.n_gpu, trainer.args.per_device_train_batch_size) == (2, 6)
    abreast.release(elsewhere)


def test_a_batch_is_multiplied_once_and_a_new_size_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    def batch(args, devices):
        vars(args)["_setup_devices"] = torch.device("cuda:0")
        integration._as_one_gpu(args, tuple(abreast.parse_devices(devices)))
        return args.train_batch_size

    args = arguments(tmp_path)
    assert batch(args, "5,7") == batch(args, "5,7") == 12
    assert batch(dataclasses.replace(args), "0-2") == 18
    assert batch(args, "cuda:0*2,cpu") == 6
    args.per_device_train_batch_size = 12
    assert batch(args, "5,7") == 24


def test_a_release_that_counts_gpus_another_way_is_stopped(tmp_path):
    class Changed(hf.TrainingArguments):
        n_gpu = 2

    with pytest.raises(RuntimeError, match=r"does not fit this Trainer .* still counts several"):
        hf.Trainer(abreast.parallelize(gpt2(), "cpu*2"), arguments(tmp_path, Changed))


def test_a_release_that_wraps_the_model_anyway_is_stopped(tmp_path):
    class Changed(hf.Trainer):
        def _wrap_model(self, model, **_):
            return nn.DataParallel(model)

    model = abreast.parallelize(gpt2(), "cpu*2")
    with pytest.raises(RuntimeError, match="still wraps the model"):
        Changed(model, arguments(tmp_path), train_dataset=samples()).train()
    nn.DataParallel(model)  # Outside Trainer, that is the user's own business.


def test_a_trainer_for_ddp_says_which_to_keep(tmp_path):
    class Launched(hf.TrainingArguments):
        parallel_mode = hf.training_args.ParallelMode.DISTRIBUTED

    with pytest.raises(RuntimeError, match=r"Keep one of the two\. .* plain `python`"):
        hf.Trainer(abreast.parallelize(gpt2(), "cpu*2"), arguments(tmp_path, Launched))


def test_a_trainer_on_a_gpu_does_not_take_a_model_from_the_cpu(tmp_path):
    args = arguments(tmp_path)
    vars(args)["_setup_devices"] = torch.device("cuda:0")
    with pytest.raises(RuntimeError, match=r"keeps the model on cpu.* Pass use_cpu=True"):
        hf.Trainer(abreast.parallelize(gpt2(), "cpu*2"), args)


@pytest.mark.frameworks
def test_grpos_generation_batch_follows_the_batch_unless_it_was_given(tmp_path):
    trl = pytest.importorskip("trl")

    def follow(**given):
        args = trl.GRPOConfig(tmp_path, per_device_train_batch_size=8, use_cpu=True, **given)
        args.per_device_train_batch_size = 16
        follow_batch_size(args)
        return args.generation_batch_size, args.steps_per_generation

    assert follow(steps_per_generation=4) == (64, 4)
    assert follow(generation_batch_size=32) == (32, 2)
    with pytest.raises(ValueError, match="generation_batch_size=24 is not a multiple of 16"):
        follow(generation_batch_size=24)

import re

import pytest
import torch

import abreast

ONE = ("--devices", "cpu")
TWO = ("--devices", "cpu*2", "--shares", "3,2")


def assert_same_weights(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("audio_video_mask.py", ("--epochs", 2)),
        ("sentence_vae.py", ("--epochs", 4)),
        ("video_classifier.py", ("--epochs", 4, "--clips", 200)),
        ("whole_loop.py", ("--epochs", 2)),
        ("hugging_face.py", ("--steps", 10)),
    ],
)
def test_an_example_learns_the_same_on_two_devices_as_on_one(example, name, settings):
    want, got = example(name, *ONE, *settings), example(name, *TWO, *settings)
    assert got.output == want.output
    assert_same_weights(got.model, want.model)

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", got.output)]
    assert losses[-1] < 0.9 * losses[0]

    report = abreast.report(got.model).to_dict()
    assert sum(call["split_calls"] for call in report["calls"]) >= len(losses)
    first, second = (device["rows"] for device in report["devices"])
    assert first / second == pytest.approx(3 / 2, rel=0.15)


def test_the_vae_is_shared_as_a_whole_and_names_its_classes(example):
    got = example("sentence_vae.py", *TWO, "--epochs", 1)
    assert got.output.startswith("classes: contradiction (24), entailment (24), neutral (24)\n")
    calls = abreast.report(got.model).to_dict()["calls"]
    split = {call["name"]: call["split_calls"] for call in calls}
    assert split == {"PairVAE.negative_elbo": 3, "PairVAE.write": 1}


@pytest.mark.frameworks
def test_lora_under_trainer_learns_the_same_on_two_devices_as_on_one(example, tmp_path):
    pytest.importorskip("peft")
    name, steps = "trainer_with_lora.py", ("--steps", 20)
    want = example(name, *ONE, *steps, "--output", tmp_path / "one")
    got = example(name, *TWO, *steps, "--output", tmp_path / "two")
    before, after = map(float, re.findall(r"validation loss (\S+)", got.output))
    assert after < 0.9 * before
    assert f"validation loss {after:.3f}" in want.output
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), rtol=0, atol=1e-4)
    assert (tmp_path / "two/adapter_model.safetensors").exists()

    report = abreast.report(got.model).to_dict()
    assert report["calls"][0]["split_calls"] == report["calls"][0]["calls"] > 20
    first, second = (device["rows"] for device in report["devices"])
    assert first / second == pytest.approx(3 / 2, rel=0.15)


def test_a_run_saved_on_one_device_resumes_on_two(example, tmp_path):
    name, saving = "audio_video_mask.py", ("--checkpoint", tmp_path / "masks.pt")
    straight = example(name, *ONE, "--epochs", 2)
    before = example(name, *ONE, *saving, "--epochs", 1)
    after = example(name, *TWO, *saving, "--epochs", 2)
    assert before.output + after.output == straight.output
    assert_same_weights(after.model, straight.model)
    assert torch.equal(after.model.video[0].weight, before.model.video[0].weight), "not frozen"


def test_a_hugging_face_model_saved_from_two_devices_loads_again(example, tmp_path):
    saved = example("hugging_face.py", *TWO, "--steps", 1, "--save", tmp_path)
    loaded = example("hugging_face.py", *ONE, "--steps", 0, "--model", tmp_path)
    assert_same_weights(loaded.model, saved.model)


def test_gpu_numbers_are_read_as_gpus(example):
    with pytest.raises((ValueError, SystemExit), match="cuda:55 and cuda:57"):
        example("whole_loop.py", "--gpu", 55, 57)

"""bitsandbytes' quantised layers and MONAI's MetaTensor, on CPU replicas against one device."""

import importlib

import pytest
import torch
import transformers as hf
from torch import nn

import abreast
from abreast.integrations import transformers as integration
from tests.integrations.test_trainer import arguments
from tests.support.setups import GLOO
from tests.support.training import score, train

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def setup(monkeypatch):
    """The transport of GPUs, on which weights really travel."""
    return GLOO.use(monkeypatch)


def library(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")
    return importlib.import_module(name)


def facts(model):
    return abreast.report(model).to_dict()


def quantised_llama(folder, **quantisation):
    """Make a model with frozen quantised layers, adapters and checkpointing."""
    library("bitsandbytes")
    peft = library("peft")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    config = hf.LlamaConfig(vocab_size=20, num_attention_heads=2, use_cache=False, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    base = hf.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=hf.BitsAndBytesConfig(**quantisation), device_map="cpu"
    )
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(peft.prepare_model_for_kbit_training(base), adapters).train()


@pytest.mark.parametrize("quantisation", [NF4, {"load_in_8bit": True}], ids=["4 bits", "8 bits"])
def test_qlora(parity, tmp_path, quantisation):
    moved = []

    @parity(dtype=torch.float32, tolerance=1e-5)
    def script(wrap):
        model = wrap(quantised_llama(tmp_path, **quantisation))
        assert model.is_activation_checkpointing

        def loss():
            tokens = torch.randint(20, (6, 8))
            return model(input_ids=tokens, labels=tokens).loss

        for value in train(model, loss, steps=5):
            moved.append(parity.bytes_moved(model))
            yield value

    (model,) = script.models
    assert script.split_calls == {"PeftModelForCausalLM"}
    assert facts(model)["gathers"] == []
    workers = len(facts(model)["devices"]) - 1
    packed = workers * sum(x.nbytes for x in model.parameters() if not x.is_floating_point())
    # The packed weights travel once. A step moves adapters, their gradients and small buffers.
    step = moved[-1] - moved[-2]
    assert step < packed / 4
    assert packed < moved[-1] - 5 * step < 1.9 * packed


def test_the_outlier_columns_are_those_of_the_whole_batch(parity):
    bnb, moved = library("bitsandbytes"), []

    @parity(dtype=torch.float32, tolerance=1e-5)
    def script(wrap):
        layer = bnb.nn.Linear8bitLt(256, 1024, has_fp16_weights=False, threshold=6.0).to("cpu")
        model = wrap(nn.Sequential(layer, nn.Linear(1024, 1)).eval())  # A CPU trains another way.
        for rows in [11], [], [0, 7], [5]:
            x = torch.randn(12, 256).clamp(-3, 3)
            x[rows, rows] = 20.0
            output = model(x.requires_grad_())
            score(output).backward()
            assert layer.state.idx.tolist() == rows
            moved.append(parity.bytes_moved(model))
            yield output, x.grad

    assert script.split_calls == {"Sequential"}
    assert facts(script.models[0])["gathers"] == []
    assert moved[-1] - moved[-2] < 256 * 1024  # The layer stores new columns, and keeps its codes.


def test_abreast_run_shares_a_trainers_quantised_model(tmp_path, monkeypatch):
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(20, (18, 8))]

    def run():
        torch.manual_seed(0)
        model = quantised_llama(tmp_path, **NF4)
        return model, hf.Trainer(model, arguments(tmp_path), train_dataset=rows).train()

    _, plain = run()
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*2")
    monkeypatch.setattr(
        integration, "_parallelize", lambda model: abreast.parallelize(model, shares=[1, 1])
    )
    model, shared = run()
    assert shared.training_loss == pytest.approx(plain.training_loss, rel=1e-5)
    assert facts(model)["calls"][0]["split_calls"] == 3


def test_a_unet_on_metatensors(parity):
    monai = library("monai")

    @parity(work=None, dtype=torch.float32, tolerance=1e-5)
    def script(wrap):
        model = wrap(monai.networks.nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, norm="batch"))
        for step in range(3):
            scans = [
                monai.data.MetaTensor(
                    torch.randn(1, 8, 8), torch.eye(4) * (at + 1), {"name": f"scan {step}.{at}"}
                )
                for at in range(6)
            ]
            output = model(images := monai.data.list_data_collate(scans))
            score(output).backward()
            last = monai.data.decollate_batch(output.detach())[-1]
            yield output.as_tensor(), output.meta is images.meta, last.affine, last.meta["name"]

    report = facts(script.models[0])
    assert [(call["name"], call["split_calls"]) for call in report["calls"]] == [("UNet", 3)]
    assert all(device["rows"] for device in report["devices"])
    assert report["gathers"] == []

"""How much of a step's work stays on home, with other people's libraries.

    python -m benchmarks.libraries [NAME ...]

Each script runs plainly and on two CPU replicas with even shares. The *work* is the number of
multiply-adds in the products and convolutions that this process runs in one steady step, forward
and backward. It is read from torch's profiler, so it depends neither on abreast nor on the clock.
"""

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import abreast

Wrap = Callable[[nn.Module], nn.Module]
Script = Callable[[Wrap], nn.Module]

STEPS, BATCH = 6, 8
"""The last step is measured. The earlier ones have the audit and the proofs of regions."""
WORDS = ["[PAD]", "[EOS]", *"abcdefghijklmnopqrstuvwxyz"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}

SCRIPTS: dict[str, tuple[str, Script]] = {}
"""By name: the package that a script is about, and the script."""


def script(package: str) -> Callable[[Script], Script]:
    return lambda function: SCRIPTS.setdefault(function.__name__, (package, function))[1]


def train(model: nn.Module, loss: Callable[[], Tensor]) -> nn.Module:
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 1e-3)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model


def settings() -> dict[str, object]:
    return {
        "output_dir": ".",
        "per_device_train_batch_size": BATCH,
        "max_steps": STEPS,
        "optim": "sgd",
        "learning_rate": 0.01,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def llama() -> nn.Module:
    import transformers as hf

    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, bos_token_id=None, eos_token_id=1))


def tokens(rows: int = BATCH) -> Tensor:
    return torch.randint(2, len(WORDS), (rows, 16))


def texts() -> list[str]:
    return [" ".join(WORDS[at] for at in row) for row in tokens(STEPS * BATCH)]


def tokenizer() -> object:
    import tokenizers
    import transformers as hf

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="z"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


@script("transformers")
def trainer(wrap: Wrap) -> nn.Module:
    import transformers as hf

    model, rows = wrap(llama()), [{"input_ids": x, "labels": x} for x in tokens(STEPS * BATCH)]
    hf.Trainer(model, hf.TrainingArguments(**settings()), train_dataset=rows).train()
    return model


@script("transformers")
def whisper(wrap: Wrap) -> nn.Module:
    """With SpecAugment, which masks the input in place."""
    import transformers as hf

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 128}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0),
        vocab_size=len(WORDS),
        eos_token_id=1,
        d_model=64,
        max_source_positions=32,
        apply_spec_augment=True,
    )
    model = wrap(hf.WhisperForConditionalGeneration(config))
    return train(model, lambda: model(torch.randn(BATCH, 80, 64), labels=tokens()).loss)


@script("transformers")
def detr(wrap: Wrap) -> nn.Module:
    """Under Accelerate, whose state its loss asks for."""
    import accelerate
    import transformers as hf

    accelerate.PartialState(cpu=True)
    stages = {"hidden_sizes": [32, 64], "depths": [1, 1], "out_features": ["stage2"]}
    sizes = {"layers": 1, "ffn_dim": 128}
    config = hf.DetrConfig(
        **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
        backbone_config=hf.ResNetConfig(embedding_size=16, **stages),
        d_model=64,
        num_queries=8,
        num_labels=3,
        dropout=0.0,
    )
    model = wrap(hf.DetrForObjectDetection(config))

    def objects() -> dict[str, Tensor]:
        return {"class_labels": torch.randint(3, (2,)), "boxes": 0.3 + 0.3 * torch.rand(2, 4)}

    def loss() -> Tensor:
        return model(torch.randn(BATCH, 3, 64, 64), labels=[objects() for _ in range(BATCH)]).loss

    return train(model, loss)


@script("trl")
def sft(wrap: Wrap) -> nn.Module:
    import datasets
    import trl

    llama().save_pretrained("model")
    model = wrap(type(llama()).from_pretrained("model"))
    rows, args = datasets.Dataset.from_dict({"text": texts()}), trl.SFTConfig(**settings())
    trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer()).train()
    return model


@script("peft")
def lora(wrap: Wrap) -> nn.Module:
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    model = wrap(peft.get_peft_model(llama(), config))
    return train(model, lambda: model(input_ids=(x := tokens()), labels=x).loss)


def quantised_lora(wrap: Wrap, **quantisation: object) -> nn.Module:
    import peft
    import transformers as hf

    llama().save_pretrained("model")
    config = hf.BitsAndBytesConfig(**quantisation)
    base = type(llama()).from_pretrained("model", quantization_config=config, device_map="cpu")
    base = peft.prepare_model_for_kbit_training(base)  # This switches checkpointing on.
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    model = wrap(peft.get_peft_model(base, adapters).train())
    return train(model, lambda: model(input_ids=(x := tokens()), labels=x).loss)


@script("bitsandbytes")
def qlora(wrap: Wrap) -> nn.Module:
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return quantised_lora(wrap, load_in_4bit=True, **nf4)


@script("bitsandbytes")
def lora_in_8_bits(wrap: Wrap) -> nn.Module:
    return quantised_lora(wrap, load_in_8bit=True)


@script("torchao")
def lora_on_torchao(wrap: Wrap) -> nn.Module:
    import peft
    import transformers as hf
    from torchao.quantization import Int8WeightOnlyConfig

    llama().save_pretrained("model")
    config = hf.TorchAoConfig(Int8WeightOnlyConfig())
    base = type(llama()).from_pretrained("model", quantization_config=config, device_map="cpu")
    base.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    model = wrap(peft.get_peft_model(base, adapters).train())
    return train(model, lambda: model(input_ids=(x := tokens()), labels=x).loss)


@script("monai")
def unet(wrap: Wrap) -> nn.Module:
    import monai

    model = wrap(monai.networks.nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1))
    dice = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)

    def loss() -> Tensor:
        scans = [monai.data.MetaTensor(torch.randn(1, 16, 16, 16)) for _ in range(BATCH)]
        images = monai.data.list_data_collate(scans)
        return dice(model(images), images > 0)

    return train(model, loss)


@script("accelerate")
def accelerate_loop(wrap: Wrap) -> nn.Module:
    import accelerate

    model = accelerate.Accelerator(cpu=True).prepare(wrap(llama()))
    return train(model, lambda: model(input_ids=(x := tokens()), labels=x).loss)


@script("lightning")
def lightning_trainer(wrap: Wrap) -> nn.Module:
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))

        def training_step(self, x: Tensor) -> Tensor:
            return (self.layers(x) - x[:, :1]).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.01)

    model, loader = wrap(Regressor()), torch.utils.data.DataLoader(torch.randn(99, 64), BATCH)
    lightning.Trainer(accelerator="cpu", max_steps=STEPS, barebones=True).fit(model, loader)
    return model


@script("sentence-transformers")
def sentence_pairs(wrap: Wrap) -> nn.Module:
    import datasets
    import sentence_transformers as st
    import transformers as hf
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    hf.BertModel(hf.BertConfig(**SIZES, **no_dropout)).save_pretrained("model")
    tokenizer().save_pretrained("model")
    model = wrap(st.SentenceTransformer("model", device="cpu"))
    rows = datasets.Dataset.from_dict({"anchor": texts(), "positive": texts()})
    args = st.SentenceTransformerTrainingArguments(**settings())
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, args, train_dataset=rows, loss=loss).train()
    return model


@script("ultralytics")
def yolo(wrap: Wrap) -> nn.Module:
    """`train` rebuilds the model, so the line goes into a callback. `abreast run` needs none."""
    import cv2
    from ultralytics import YOLO

    for folder in "images", "labels":
        os.mkdir(folder)
    for at in range(STEPS * BATCH):
        cv2.imwrite(f"images/{at}.png", np.random.randint(256, size=(64, 64, 3), dtype=np.uint8))
        Path(f"labels/{at}.txt").write_text(f"{at % 2} {0.4 + at / 300} 0.5 0.4 0.4")
    Path("data.yaml").write_text(f"path: {os.getcwd()}\ntrain: images\nval: images\nnames: [a, b]")
    detector, trained = YOLO("yolo11n.yaml"), []
    detector.add_callback("on_train_start", lambda trainer: trained.append(wrap(trainer.model)))
    detector.train(
        data="data.yaml",
        project=os.getcwd(),
        device="cpu",
        optimizer="SGD",
        lr0=1e-4,
        warmup_epochs=0,
        epochs=1,
        batch=BATCH,
        nbs=BATCH,
        imgsz=64,
        workers=0,
        **dict.fromkeys(("plots", "amp", "val", "pretrained"), False),
    )
    return trained[0]


def multiply_adds(name: str, shapes: list[list[int]], constants: list[object]) -> float:
    """Count the multiply-adds of one op, from what the profiler has recorded of it."""
    if name in ("aten::mm", "aten::bmm"):
        return math.prod(shapes[0]) * shapes[1][-1]
    if name in ("aten::addmm", "aten::baddbmm"):
        return math.prod(shapes[1]) * shapes[2][-1]
    if name == "aten::convolution":  # Ignores the padding, which home's share does not depend on.
        (rows, _, *size), weight, stride, is_transposed = *shapes[:2], constants[3], constants[6]
        positions = math.prod(size) / (1 if is_transposed else math.prod(stride))
        return rows * positions * math.prod(weight)
    if name == "aten::convolution_backward":  # One convolution for the input, one for the weight.
        return 2 * multiply_adds("aten::convolution", shapes[1:], constants[1:])
    return 0


@contextlib.contextmanager
def last_step_profiled() -> Iterator[torch.autograd.profiler.profile]:
    """Profile from the end of the last optimizer step but one, to the end of the last."""
    profile, steps = torch.autograd.profiler.profile(record_shapes=True), []
    with contextlib.ExitStack() as stack:

        def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if type(optimizer).__module__.startswith("torch."):  # Not a library's wrapper too.
                steps.append(optimizer)
                if len(steps) == STEPS - 1:
                    stack.enter_context(profile)
                elif len(steps) == STEPS:
                    stack.close()

        with register_optimizer_step_post_hook(after_step):
            yield profile


def measure(run: Script, wrap: Wrap) -> tuple[float, Tensor]:
    """Return this process's work in a script's last step, and the weights that were trained."""
    torch.manual_seed(0)
    np.random.seed(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(sys.stderr),
        last_step_profiled() as profile,
    ):
        model = run(wrap)
    ops = profile.function_events
    work = sum(multiply_adds(op.name, op.input_shapes, op.concrete_inputs) for op in ops)
    return work, torch.cat([x.detach().flatten() for x in model.parameters() if x.requires_grad])


def main(names: list[str]) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="NO")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    if unknown := [name for name in names if name not in SCRIPTS]:
        sys.exit(f"There is no script {unknown[0]!r}. Choose among {', '.join(SCRIPTS)}.")
    for name in names or SCRIPTS:
        package, run = SCRIPTS[name]
        try:
            label = f"{name:20}{package} {version(package)}"
        except PackageNotFoundError:
            print(f"{name:20}needs {package}")
            continue
        whole, expected = measure(run, lambda model: model)
        own, found = measure(run, lambda model: abreast.parallelize(model, "cpu*2", shares=[1, 1]))
        difference = (found - expected).abs().max()
        print(f"{label:52}home's work {own / whole:4.0%}, weights differ by {difference:.0e}")


if __name__ == "__main__":
    main(sys.argv[1:])

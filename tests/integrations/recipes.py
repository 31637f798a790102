"""Training scripts for other people's frameworks, as their users write them.

    python recipes.py FOLDER BATCH DEVICES [RECIPE...]

saves each recipe's numbers in FOLDER. BATCH is the batch size that the script asks for. DEVICES is
a list for the one line, "unchanged" for a script without it, or "plain" for one whose libraries
abreast has not even patched. Many recipes share a process because importing the frameworks takes
far longer than training these models.
"""

import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}


class Run:
    """What differs between the runs of a recipe."""

    def __init__(self, batch, devices, folder):
        self.batch, self.devices, self.folder = batch, devices, folder

    def wrap(self, model, devices=None, **options):
        if self.devices in ("plain", "unchanged"):
            return model
        import abreast

        return abreast.parallelize(model, devices or self.devices, shares=[3, 2], **options)

    @property
    def home(self):
        return int(self.devices[0]) if self.devices[0].isdigit() else 0

    def settings(self, **changes):
        return {
            "output_dir": self.folder,
            "per_device_train_batch_size": self.batch,
            "per_device_eval_batch_size": self.batch,
            "max_steps": 3,
            "optim": "sgd",  # Adam would hide a gradient of the wrong size.
            "learning_rate": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            **changes,
        }


def llama():
    import transformers as hf

    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, bos_token_id=None, eos_token_id=1))


def bert():
    import transformers as hf

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **no_dropout, num_labels=3))


def lora_config():
    import peft

    # By default one factor starts at zero, and so does the gradient of the other.
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)


def with_lora(model):
    import peft

    # PEFT draws the factors where they are made, which is the CPU wherever the model is.
    return peft.get_peft_model(model, lora_config())


def rows(classes=False):
    """Of unequal lengths, and with a short last batch."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(2, len(WORDS), (29, 7), generator=generator)
    mask = torch.arange(7) < torch.randint(2, 8, (29, 1), generator=generator)
    labels = ids[:, 0] % 3 if classes else ids.masked_fill(~mask, -100)
    columns = zip(ids * mask, mask.long(), labels, strict=True)
    return [{"input_ids": x, "attention_mask": m, "labels": y} for x, m, y in columns]


def outcome(trainer, **more):
    keys = ("loss", "grad_norm", "eval_loss", "reward")
    logs = [{key: log[key] for key in keys if key in log} for log in trainer.state.log_history]
    return trainer.model, {"logs": logs, **more}


def trainer(run, make=llama, lora=None, compute_loss_func=None, **changes):
    import transformers as hf

    model = run.wrap(with_lora(make()) if lora == "before" else make())
    model = with_lora(model) if lora == "after" else model
    data, args = rows(classes=make is bert), hf.TrainingArguments(**run.settings(**changes))
    trainer = hf.Trainer(model, args, train_dataset=data, compute_loss_func=compute_loss_func)
    trainer.train()
    trainer.evaluate(data)
    return outcome(trainer, predictions=torch.from_numpy(trainer.predict(data).predictions))


def summed_loss(outputs, labels, num_items_in_batch):
    loss = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
    return loss / num_items_in_batch


def trainer_resumes(run):
    """The second Trainer is given the arguments that the first has used."""
    import transformers as hf

    args = hf.TrainingArguments(**run.settings(save_strategy="steps", save_steps=2, max_steps=5))
    hf.Trainer(run.wrap(llama()), args, train_dataset=rows()).train()
    trainer = hf.Trainer(run.wrap(llama()), args, train_dataset=rows())
    trainer.train(f"{run.folder}/checkpoint-2")
    assert b"abreast" not in Path(run.folder, "checkpoint-2/training_args.bin").read_bytes()
    return outcome(trainer)


def trainer_comes_first(run):
    import transformers as hf

    trainer = hf.Trainer(llama(), hf.TrainingArguments(**run.settings()), train_dataset=rows())
    run.wrap(trainer.model)
    trainer.train()
    return outcome(trainer)


def trainer_makes_the_model(run):
    import transformers as hf

    args = hf.TrainingArguments(**run.settings())
    trainer = hf.Trainer(args=args, model_init=lambda: run.wrap(llama()), train_dataset=rows())
    trainer.train()
    return outcome(trainer)


def tokenizer():
    import tokenizers
    import transformers as hf

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="z"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def sentences():
    return [" ".join(WORDS[i] for i in row["input_ids"] if i) + " " for row in rows()]


def early_letters(completions, **_):
    return [float(sum(letter < "m" for letter in text.split())) for text in completions]


def trl_trainer(run, kind, lora=False, **changes):
    import datasets
    import transformers as hf
    import trl

    texts = sentences()
    columns, more = {"text": texts}, {}
    if kind == "DPO":
        columns = {"prompt": texts, "chosen": texts[::-1], "rejected": texts[1:] + texts[:1]}
    if kind == "KTO":
        labels = [bool(at % 2) for at in range(len(texts))]
        columns = {"prompt": texts, "completion": texts[::-1], "label": labels}
    if generates := kind in ("GRPO", "RLOO"):
        columns, more = {"prompt": texts}, {"reward_funcs": early_letters}
        changes = {"num_generations": 4, "max_completion_length": 4, **changes}
    if changes.get("use_cpu"):  # CPU replicas count as one device.
        changes["per_device_train_batch_size"] = 8
    llama().save_pretrained(run.folder)  # TRL loads the reference model from the model's path.
    model = hf.AutoModelForCausalLM.from_pretrained(run.folder)
    if lora == "before":
        model = with_lora(model)
    elif run.devices == "unchanged":  # Under `abreast run`, the model may be given by its name.
        model, changes["model_init_kwargs"] = run.folder, {"device_map": None}
    trainer = getattr(trl, f"{kind}Trainer")(
        run.wrap(model, "cpu*2" if changes.get("use_cpu") else None, exact_random=generates),
        args=getattr(trl, f"{kind}Config")(**run.settings(**changes)),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        peft_config=lora_config() if lora is True else None,
        **more,
    )
    trainer.train()
    if getattr(trainer, "ref_model", None) is not None and run.devices != "plain":
        assert len(work_of(trainer.ref_model)["devices"]) == 2
    return outcome(trainer)


def sentence_transformers_trainer(run):
    """The loss holds the model, whose modules fill a dict that the loss then reads."""
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    bert().bert.save_pretrained(run.folder)
    tokenizer().save_pretrained(run.folder)
    model = run.wrap(st.SentenceTransformer(run.folder, device="cpu"))
    pairs = datasets.Dataset.from_dict({"anchor": sentences(), "positive": sentences()[::-1]})
    args = st.SentenceTransformerTrainingArguments(**run.settings())
    loss = MultipleNegativesRankingLoss(model)
    trainer = st.SentenceTransformerTrainer(model, args, train_dataset=pairs, loss=loss)
    trainer.train()
    return outcome(trainer, embeddings=torch.from_numpy(model.encode(sentences())))


def regressor():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))

        def forward(self, x):
            return self.layers(x).tanh()

        def training_step(self, x):
            return (self(x) - x[:, :1]).square().mean()

        def validation_step(self, x):
            self.log("error", self.training_step(x), batch_size=len(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Regressor()


QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def lightning_trainer(run):
    """Lightning's batch is the loader's, so it is the same number in every run."""
    import lightning

    model, loader = run.wrap(regressor()), torch.utils.data.DataLoader(torch.randn(29, 4), 8)
    trainer = lightning.Trainer(max_epochs=2, devices=[run.home], **QUIET)
    trainer.fit(model, loader, loader)
    return model, {"validation": trainer.validate(model, loader, verbose=False)}


def accelerate_loop(run, lora=False):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model = with_lora(run.wrap(llama())) if lora else run.wrap(llama())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(rows(), 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch, use_cache=False).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return model, {"losses": losses}


float32 = partial(trl_trainer, bf16=False)
# TRL's default. On a GPU it needs a kernel that pretend ones lack, so these use CPU replicas.
bfloat16 = partial(trl_trainer, use_cpu=True)

RECIPES = {
    "trainer": trainer,
    "trainer_accumulates": partial(trainer, gradient_accumulation_steps=2),
    "trainer_smooths_labels": partial(trainer, label_smoothing_factor=0.1),
    "trainer_with_a_loss_function": partial(trainer, compute_loss_func=summed_loss),
    "trainer_classifies": partial(trainer, make=bert, gradient_accumulation_steps=2),
    "trainer_checkpoints": partial(trainer, gradient_checkpointing=True),
    "trainer_with_lora_before": partial(trainer, lora="before"),
    "trainer_with_lora_after": partial(trainer, lora="after", gradient_checkpointing=True),
    "trainer_resumes": trainer_resumes,
    "trainer_comes_first": trainer_comes_first,
    "trainer_makes_the_model": trainer_makes_the_model,
    "sft": partial(float32, kind="SFT"),
    "sft_with_lora": partial(float32, kind="SFT", lora=True),
    "sft_in_bfloat16": partial(bfloat16, kind="SFT"),
    "dpo": partial(float32, kind="DPO"),
    "dpo_with_lora": partial(float32, kind="DPO", lora=True),
    "dpo_with_adapters": partial(float32, kind="DPO", lora="before"),
    "dpo_in_bfloat16": partial(bfloat16, kind="DPO", lora=True),
    "grpo": partial(float32, kind="GRPO", gradient_accumulation_steps=2),
    "grpo_with_lora": partial(float32, kind="GRPO", lora=True, generation_batch_size=16, beta=0.1),
    "rloo": partial(float32, kind="RLOO", gradient_accumulation_steps=2),
    "kto": partial(float32, kind="KTO"),
    "grpo_in_bfloat16": partial(bfloat16, kind="GRPO"),
    "sentence_transformers": sentence_transformers_trainer,
    "lightning": lightning_trainer,
    "accelerate": accelerate_loop,
    "accelerate_with_lora": partial(accelerate_loop, lora=True),
}


def work_of(model):
    """The report of the outermost parallelized part of a model."""
    from abreast import report
    from abreast.api import lookup

    return report(next(filter(lookup, model.modules()))).to_dict()


def follow(recipe, batch, devices):
    import transformers as hf

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "abreast:")
        warnings.filterwarnings("ignore", r"abreast: \d+% of the")  # These depend on the clock.
        model, numbers = recipe(Run(batch, devices, folder))
    return {
        "numbers": {**numbers, "weights": {k: v.cpu() for k, v in model.state_dict().items()}},
        "report": None if devices == "plain" else work_of(model),
        "patched": hasattr(hf.Trainer.train, "__wrapped__"),
        "warnings": [str(w.message) for w in caught if str(w.message).startswith("abreast:")],
    }


if __name__ == "__main__":
    folder, batch, devices, *names = sys.argv[1:]
    if devices == "plain":  # The pretend GPUs import abreast, which then waits for the libraries.
        sys.meta_path[:] = [each for each in sys.meta_path if "abreast" not in repr(each)]
    for name in names or RECIPES:
        try:
            result = follow(RECIPES[name], int(batch), devices)
        except Exception:
            result = {"error": traceback.format_exc()}
        torch.save(result, Path(folder, name))

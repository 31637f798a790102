"""Fine-tune a language model with LoRA, under Hugging Face's Trainer.

Trainer takes the parallelized model for one large GPU. Its batch is --batch times the number of
GPUs, and its losses are those that one GPU would give on that batch.

The text is Python's own language reference. Without --model nothing is downloaded: a tiny Llama
starts from random weights.

    python examples/trainer_with_lora.py --devices 0,1 --model HuggingFaceTB/SmolLM2-135M --lr 5e-4
"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
import transformers as hf

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices(None))
parser.add_argument("--shares", help="a fixed ratio of rows, such as 3,1")
parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=16, help="rows for each GPU")
parser.add_argument("--lr", type=float, default=5e-3)
parser.add_argument("--output", default="lora-adapter", help="a folder for the adapter")
args = parser.parse_args()

torch.manual_seed(0)
if args.model:
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
else:
    tokenizer = hf.ByT5Tokenizer()  # One token per byte, so it needs no files.
    widths = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **widths)
    model = hf.AutoModelForCausalLM.from_config(config)

head = None if args.model else ["lm_head"]  # A random one has to be trained too.
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=head)
model = peft.get_peft_model(model, lora)
model = abreast.parallelize(model, args.devices, shares=args.shares)  # The one line.

lines = [line.strip() for text in topics.values() for line in text.splitlines()]
lines = [line for line in dict.fromkeys(lines) if len(line.split()) > 3]
rows = [tokenizer(line, truncation=True, max_length=72) for line in lines]

settings = hf.TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    per_device_eval_batch_size=args.batch,
    learning_rate=args.lr,
    logging_steps=10,
    save_strategy="no",
    use_cpu=args.devices[0].type == "cpu",
)
trainer = hf.Trainer(
    model,
    settings,
    data_collator=hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=rows[64:],
    eval_dataset=rows[:64],
)
print(f"validation loss {trainer.evaluate()['eval_loss']:.3f} before training")
trainer.train()
print(f"validation loss {trainer.evaluate()['eval_loss']:.3f} after it")
model.save_pretrained(args.output)

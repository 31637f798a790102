"""Fine-tune a Hugging Face language model, which computes its loss inside `forward`.

The loss is a mean over the tokens that are not padding, and each device holds a different number
of those. It still comes back as one number, the one that one device gives.

The text is Python's own language reference. Without --model nothing is downloaded: a tiny GPT-2
starts from random weights.

    python examples/hugging_face.py --devices 0,1 --model distilbert/distilgpt2 --lr 5e-5
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, GPT2Config

import abreast

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices(None))
parser.add_argument("--shares", help="a fixed ratio of rows, such as 3,1")
parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--save", help="a folder for the result")
args = parser.parse_args()
device = args.devices[0]

torch.manual_seed(0)
if args.model:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model)
else:
    tokenizer = ByT5Tokenizer()  # One token per byte, so it needs no files.
    size = {"vocab_size": len(tokenizer), "n_embd": 64, "n_layer": 2, "n_head": 2}
    no_dropout = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = AutoModelForCausalLM.from_config(GPT2Config(**size, **no_dropout, **ends))

model = model.to(device).train()
model = abreast.parallelize(model, args.devices, shares=args.shares)  # The one line.
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

lines = [line.strip() for text in topics.values() for line in text.splitlines()]
lines = [line for line in lines if len(line.split()) > 3]
for step in range(1, args.steps + 1):
    texts = [lines[row] for row in torch.randint(len(lines), (16,))]
    batch = tokenizer(texts, padding="longest", truncation=True, max_length=72, return_tensors="pt")
    batch = batch.to(device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer.zero_grad()
    loss = model(**batch, labels=labels, use_cache=False).loss
    loss.backward()
    optimizer.step()
    if step == 1 or step % 10 == 0:
        print(f"step {step}  loss {loss.item():.4f}")

if args.save:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)

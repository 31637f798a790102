"""Downloads a language model and fine-tunes it in float32, with dropout, beside one device."""

import argparse
import sys
from pydoc_data.topics import topics

import torch
import transformers

import abreast

STEPS, ROWS, TOKENS = 20, 6, 48
TOLERANCE = 1e-3


def losses(name: str, devices: list[torch.device]) -> list[float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    shares = range(len(devices), 0, -1)
    abreast.parallelize(model, devices, shares=shares, strict=True, exact_random=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    paragraphs = [
        text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 99
    ]
    torch.manual_seed(0)
    curve = []
    for start in range(0, STEPS * ROWS, ROWS):
        texts = paragraphs[start : start + ROWS]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimizer.zero_grad()
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    if len(devices) > 1:
        print(abreast.report(model), end="\n\n")
    return curve


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices())
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    devices = options.devices * (2 if len(options.devices) == 1 else 1)
    curves = list(
        zip(losses(options.model, devices[:1]), losses(options.model, devices), strict=True)
    )
    print(f"step  1 device  {len(devices)} devices")
    for step, (one, several) in enumerate(curves, 1):
        print(f"{step:4}  {one:8.5f}  {several:9.5f}")
    largest = torch.tensor(curves).diff().abs().max().item()
    print(f"The largest difference is {largest:.1e}.")
    sys.exit(not largest <= TOLERANCE)


if __name__ == "__main__":
    main()

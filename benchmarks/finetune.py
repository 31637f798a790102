"""Downloads a language model and fine-tunes it in float32, and generates, beside one device."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics
from types import FrameType

import torch
import transformers

import abreast

STEPS, ROWS, TOKENS = 20, 6, 48
TOLERANCE = 1e-3


@contextlib.contextmanager
def noting_regions() -> Iterator[list[bool]]:
    """Note for each module's `forward` whether no function mode is on, as in a region."""
    found: list[bool] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        is_forward = event == "call" and frame.f_code.co_name == "forward"
        if is_forward and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            found.append(not torch.overrides._get_current_function_mode_stack())

    sys.setprofile(note)
    try:
        yield found
    finally:
        sys.setprofile(None)


def train(name: str, devices: list[torch.device], dropout: bool) -> tuple[list[float], list[str]]:
    """The loss of each step, and then the continuations of a few prompts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train(
        dropout
    )
    model.to(devices[0])
    if len(devices) > 1:
        shares = range(len(devices), 0, -1)
        abreast.parallelize(model, devices, shares=shares, strict=True, exact_random=dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    paragraphs = [
        text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 99
    ]
    torch.manual_seed(0)
    curve = []
    for start in range(0, STEPS * ROWS, ROWS):
        texts = paragraphs[start : start + ROWS]
        batch = tokenizer(
            texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
        )
        batch = batch.to(devices[0])
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimizer.zero_grad()
        with noting_regions() as in_region:
            loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    prompts = tokenizer(paragraphs[:ROWS], truncation=True, max_length=8, return_tensors="pt")
    output = model.eval().generate(**prompts.to(devices[0]), max_new_tokens=20, pad_token_id=0)
    if len(devices) > 1:
        print(abreast.report(model))
        print(
            f"In the last step, {sum(in_region)} of {len(in_region)} module calls were in regions."
        )
        assert dropout or sum(in_region) > 0.8 * len(in_region)
        assert all(
            call["split_calls"] == call["calls"]
            for call in abreast.report(model).to_dict()["calls"]
        )
    return curve, tokenizer.batch_decode(output)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--devices", type=abreast.parse_devices, default=abreast.parse_devices())
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()
    devices = options.devices * (2 if len(options.devices) == 1 else 1)
    agrees = True
    for dropout in False, True:
        (one, text), (several, same) = (
            train(options.model, each, dropout) for each in (devices[:1], devices)
        )
        largest = max(abs(a - b) for a, b in zip(one, several, strict=True))
        print(
            f"Dropout {'on' if dropout else 'off'}: the loss goes from {one[0]:.4f} "
            f"to {one[-1]:.4f}, the curves are at most {largest:.1e} apart, and the "
            f"generated text {'is the same' if text == same else 'differs'}.\n"
        )
        agrees &= largest <= TOLERANCE and text == same
    sys.exit(not agrees)


if __name__ == "__main__":
    main()

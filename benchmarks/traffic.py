"""The bytes that a step moves to and from one worker, on the collective transport."""

import os
from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

import abreast
from benchmarks.timing import training_step


def megabytes_per_step(model: nn.Module, loss: Callable[[], Tensor]) -> float:
    abreast.parallelize(model, "cpu*2", shares=[1, 1], strict=True)
    step = training_step(model, loss)

    def moved_after_a_step() -> int:
        step()
        return abreast.report(model).to_dict()["bytes_moved"]

    step()  # The first steps also move what audits need.
    before = moved_after_a_step()
    moved = moved_after_a_step() - before
    assert moved, "the call was not split"
    return moved / 1e6


def main() -> None:
    os.environ["ABREAST_TRANSPORT"] = "collective"
    transformers.logging.set_verbosity_error()
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def classify(rows: int) -> Tensor:
        return resnet(torch.randn(rows, 3, 224, 224), labels=torch.randint(1000, (rows,))).loss

    def predict(rows: int, read_logits: bool) -> Tensor:
        tokens = torch.randint(50_000, (rows, 64))
        output = gpt2(tokens, labels=tokens)
        if read_logits:
            output.logits.argmax(-1)
        return output.loss

    cases = {
        "ResNet-50, 224 x 224": (resnet, classify),
        "GPT-2, 64 tokens": (gpt2, lambda rows: predict(rows, read_logits=False)),
        "GPT-2, logits read": (gpt2, lambda rows: predict(rows, read_logits=True)),
    }
    for name, (model, loss) in cases.items():
        two, three = (megabytes_per_step(model, lambda n=n, f=loss: f(2 * n)) for n in (2, 3))
        row = three - two
        print(f"{name:22} {two - 2 * row:6.1f} MB a step, and {row:6.3f} MB for each row")


if __name__ == "__main__":
    main()

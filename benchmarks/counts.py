"""What a steady step asks of the host, in counts that do not move with the machine, beside DDP's.

The models have their real widths, since those decide the buckets and the regions, but only a few
short rows. Each count is that of the script's own process, on the transport that GPUs use. A plain
step and DDP's rank get the rows that home gets.
"""

import argparse
import cProfile
import gc
import os
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.profiler_util import FunctionEvent

import abreast
from abreast.pool.channel import Channel
from abreast.transport.collective import CollectiveTransport
from benchmarks.workloads import (
    CLASSES,
    Workload,
    few_tokens,
    next_tokens,
    noise,
    with_labels,
)

WARM_UP_STEPS = 4
"""The first audit and the proofs of the regions are over after these."""


class StepCounts(NamedTuple):
    """What one step has asked of the script's thread."""

    python_calls: int
    """Of Python functions and builtins."""
    torch_ops: int
    """Without those that other ops call."""
    launches: int
    """The ops that do more than allocate a tensor or make a view of one."""
    collectives: int
    messages: int
    """Sent to the workers and received from them."""
    waits: int
    """For a worker's message or a pass's last collective. A GPU's host has to wait for both."""


def count(step: Callable[[], object]) -> StepCounts:
    """Run `step` three times, under one profiler at a time, so that neither counts the other."""
    with torch.autograd.profiler.profile() as profile:
        step()
    gc.collect()  # The finalizers of the first profile's garbage would count as calls.
    # A long wait polls the workers, so a busy machine adds calls. The quieter step counts.
    calls = min(_python_calls(step), _python_calls(step), key=Counter.total)
    sent, received, synchronized = (
        calls[function.__code__]
        for function in (Channel.send, Channel.receive, CollectiveTransport.synchronize)
    )
    events = profile.function_events
    thread = events[0].thread  # Gloo's own threads run ops too.
    ops = [each for each in events if each.thread == thread and _is_outermost_op(each)]
    return StepCounts(
        python_calls=calls.total(),
        torch_ops=len(ops),
        launches=sum(map(_computes, ops)),
        collectives=sum(event.name.startswith("gloo:") for event in events),
        messages=sent + received,
        waits=received + synchronized,
    )


def _python_calls(step: Callable[[], object]) -> Counter[object]:
    """Count the calls of each function, by its code or, for a builtin, by its name."""
    with cProfile.Profile() as profile:
        step()
    calls = Counter[object]()
    for entry in profile.getstats():
        calls[entry.code] += entry.callcount
    return calls


def _is_outermost_op(event: FunctionEvent) -> bool:
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith(("aten::", "c10d::")):
        parent = parent.cpu_parent
    return parent is None and event.name.startswith("aten::")


def _computes(op: FunctionEvent) -> bool:
    """Whether an op, or one that it calls, is neither a view nor an allocation."""
    return _has_a_kernel(op.name) or any(map(_computes, op.cpu_children))


@cache
def _has_a_kernel(name: str) -> bool:
    if not name.startswith("aten::") or "empty" in name or name == "aten::_unsafe_view":
        return False
    overloads = torch._C._jit_get_schemas_for_operator(name)
    aliases = [result.alias_info for schema in overloads for result in schema.returns]
    return not any(each and not each.is_write for each in aliases)


def count_training(job: Workload, wrap: Callable[[nn.Module], nn.Module], replicas: int = 1):
    """Count a steady step of a wrapped model. Returns the counts, and that model."""
    torch.manual_seed(0)
    model, rows = wrap(job.model()), job.rows * replicas
    optimizer = job.optimizer(model.parameters())
    inputs, labels = job.batch(rows), torch.randint(CLASSES, (rows,))

    def step() -> None:
        optimizer.zero_grad()
        job.loss(model, inputs, labels).backward()
        optimizer.step()

    for _ in range(WARM_UP_STEPS):
        step()
    return count(step), model


def count_split(job: Workload, **options: bool) -> StepCounts:
    """Count a steady step on two CPU replicas. `ABREAST_TRANSPORT` has to be `collective`."""
    wrap = partial(abreast.parallelize, devices="cpu*2", shares=[1, 1], strict=True, **options)
    counts, model = count_training(job, wrap, replicas=2)
    top = abreast.report(model).to_dict()["calls"][0]
    assert top["split_calls"] == top["calls"], "a call that stays whole is cheap too"
    assert counts.collectives, "the profiler has seen no collective"
    return counts


def real(architecture: str) -> nn.Module:
    """BERT-base, ResNet-50, or a Llama of 135 million parameters."""
    import transformers as hf

    if architecture == "bert":
        return hf.BertForSequenceClassification(hf.BertConfig(num_labels=CLASSES))
    if architecture == "resnet":
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES))
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes, **heads)
    return hf.LlamaForCausalLM(config)


_FUSED, _SHORT = partial(torch.optim.AdamW, lr=1e-5, fused=True), partial(few_tokens, 8)
_IMAGES = partial(noise, (3, 64, 64))
REAL_WORKLOADS = {
    "BERT-base": Workload(partial(real, "bert"), _SHORT, 2, _FUSED, with_labels),
    "Llama": Workload(partial(real, "llama"), _SHORT, 2, _FUSED, next_tokens),
    "ResNet-50": Workload(partial(real, "resnet"), _IMAGES, 2, _FUSED, with_labels),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=REAL_WORKLOADS, default=[*REAL_WORKLOADS])
    options = parser.parse_args()
    os.environ.update(ABREAST_TRANSPORT="collective", GLOO_SOCKET_IFNAME="lo")
    titles = [name.replace("_", " ").replace("python", "Python") for name in StepCounts._fields]
    print(f"torch {torch.__version__}\n{'':43}{''.join(f'{title:>13}' for title in titles)}")

    def show(workload: str, contender: str, counts: StepCounts) -> None:
        print(f"{workload:11}{contender:32}{''.join(f'{n:13,}' for n in counts)}", flush=True)

    ddp = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    for name in options.workloads:
        job = REAL_WORKLOADS[name]
        show(name, "plain", count_training(job, lambda model: model)[0])
        # A rank does the same whatever the number of ranks, so one is enough.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        show(name, "DDP", count_training(job, ddp)[0])
        dist.destroy_process_group()
        show(name, "abreast", count_split(job))
        if name == "ResNet-50":  # DDP's BatchNorm uses each rank's own statistics.
            show(name, "abreast, sync_batchnorm=False", count_split(job, sync_batchnorm=False))


if __name__ == "__main__":
    main()

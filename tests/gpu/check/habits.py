"""What scripts for GPUs commonly do. Each runs on one GPU and on two replicas, with equal numbers.

To add one, write a generator that takes `wrap`, passes one model through it, and yields tensors.
"""

import contextlib
import tempfile
from collections import defaultdict

import torch
from torch import nn

import abreast
from benchmarks.real_models import WORDS, Translator, resnet
from tests.gpu.check.exactness import HAS_TRITON
from tests.gpu.check.results import PRETEND, check, gpus
from tests.gpu.check.twins import compare, need, need_bfloat16

STEPS = 4 if PRETEND else 8
LAG = 1_000_000 if PRETEND else 30_000_000
"""The cycles for which a stream is held up, so that a missing wait reads stale memory."""

GROUPS = defaultdict(list)


def habit(group, tolerance=2e-3):
    """Add a script to a group. `cases.CASES` gives each group a process."""

    def add(script):
        GROUPS[group].append((script, tolerance))
        return script

    return add


def run(*groups):
    for group in groups:
        for script, tolerance in GROUPS[group]:
            check(script.__name__.replace("_", " "), compare, script, tolerance)


def convolutions():
    """It takes images of any size, and gives five scores."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        *(nn.Conv2d(16, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def images(rows=16, side=10):
    """They come from the CPU's generator, which no call of a model uses."""
    return torch.randn(rows, 3, side, side, device="cpu").cuda()


def words(rows=8, length=12):
    return torch.randint(3, WORDS, (rows, length)).cuda()


def small_llama(**more):
    need("transformers")
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=WORDS, **sizes, **heads, **more))


def error_of(scores):
    return (scores - 1).square().mean()


def joined(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def train(model, loss_at, **options):
    """Yield each step's loss and gradients. `options` are for the optimizer."""
    optimizer = torch.optim.SGD(model.parameters(), 0.02, **options)
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        yield loss.detach().clone()
        yield joined(weight.grad for weight in model.parameters())
        optimizer.step()


def next_words(model):
    return lambda _: model(ids := words(), labels=ids, use_cache=False).loss


# Streams and pinned memory. Only NCCL leaves the host free enough for a race to show.


@habit("streams")
def a_prefetcher_on_its_own_stream(wrap):
    model, stream = wrap(convolutions()), torch.cuda.Stream()

    def loss_at(_):
        batch = torch.randn(16, 3, 10, 10).pin_memory()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(LAG)
            batch = batch.cuda(non_blocking=True).tanh()
        torch.cuda.current_stream().wait_stream(stream)
        batch.record_stream(torch.cuda.current_stream())
        return error_of(model(batch))

    return train(model, loss_at)


@habit("streams")
def training_off_the_default_stream(wrap):
    def loss_at(_):
        batch = images()
        torch.cuda._sleep(LAG)
        return error_of(model(batch.tanh()))

    model, stream = wrap(convolutions()), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        numbers = [*train(model, loss_at)]
    stream.synchronize()
    return numbers


@habit("streams")
def one_pinned_buffer_for_all_batches(wrap):
    model, buffer = wrap(convolutions()), torch.empty(16, 3, 10, 10).pin_memory()

    def loss_at(_):
        torch.cuda._sleep(LAG)
        buffer.normal_()
        scores = model(buffer if wrap.splits else buffer.cuda())
        buffer.fill_(torch.nan)
        return error_of(scores)

    return train(model, loss_at)


@habit("streams", tolerance=5e-2)
def float16_with_a_scaler_that_skips_steps(wrap):
    model, scaler = wrap(convolutions()), torch.amp.GradScaler("cuda", 256.0, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, fused=True)
    before = joined(model.parameters())
    for step in range(2 * STEPS):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = error_of(model(images()).float())
        scaler.scale(loss * (1e15 if step % 4 == 2 else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        yield from (loss, torch.tensor(scaler.get_scale()))
    yield joined(model.parameters()) - before


# cuDNN, and torch's switches.


@habit("kernels")
def channels_last_and_a_fused_optimizer(wrap):
    model = wrap(convolutions().to(memory_format=torch.channels_last))

    def loss_at(_):
        return error_of(model(images().to(memory_format=torch.channels_last)))

    yield from train(model, loss_at, momentum=0.9, fused=True)
    assert all(weight.grad.stride() == weight.stride() for weight in model.parameters())


@habit("kernels")
def cudnn_choosing_kernels_for_new_shapes(wrap):
    model = wrap(convolutions())
    with torch.backends.cudnn.flags(enabled=not PRETEND, benchmark=True, allow_tf32=False):
        yield from train(model, lambda at: error_of(model(images(16 - at % 3, 10 + at % 2))))


@habit("kernels")
def an_lstm_whose_weights_stay_in_one_chunk(wrap):
    """If they do not, cuDNN warns."""
    model = wrap(Translator(32, dropout=0.0))
    return train(model, lambda _: model(ids := words(length=5), ids)["loss"])


@habit("kernels")
def the_gpu_as_the_default_device(wrap):
    with torch.device("cuda"):
        model = wrap(convolutions())
        yield from train(model, lambda _: error_of(model(torch.randn(16, 3, 10, 10))))


@habit("kernels")
def only_deterministic_algorithms(wrap):
    model = wrap(convolutions()[:4])
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(True, warn_only=True)
        yield from train(model, lambda _: error_of(model(images())))


@habit("kernels")
def inference_mode(wrap):
    model = wrap(resnet(18).eval())
    with torch.inference_mode():
        return [model(images(side=32)) for _ in range(STEPS)]


@habit("kernels")
def a_detector_with_lists_of_images_and_boxes(wrap):
    """It is in float64, since its BatchNorms over four numbers amplify rounding."""
    need("torchvision")
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large as ssd

    model = wrap(ssd(weights_backbone=None, num_classes=4).double())
    boxes = torch.tensor([[4.0, 6, 30, 44], [20, 10, 46, 30]]).double().cuda()
    targets = [{"boxes": boxes + at, "labels": torch.tensor([1, 3]).cuda()} for at in range(4)]
    for _ in range(2):
        model.zero_grad()
        losses = model([*images(4, 48).double().sigmoid()], targets)
        sum(losses.values()).backward()
        yield from losses.values()
    yield joined(weight.grad for weight in model.head.parameters())


# Language models.


@habit("language")
def checkpointing_with_exact_dropout(wrap):
    model = small_llama(attention_dropout=0.2)
    model.gradient_checkpointing_enable()
    return train(model, next_words(wrap(model, exact_random=True)))


@habit("language", tolerance=4e-2)
def weights_in_bfloat16(wrap):
    need_bfloat16()
    model = wrap(small_llama().bfloat16())
    return train(model, next_words(model))


@habit("language", tolerance=0)
def sampling_from_a_model(wrap):
    model = wrap(small_llama(pad_token_id=0).double().eval(), exact_random=True)
    for prompts in words(16, 4).chunk(2):
        mask = torch.ones_like(prompts)
        yield model.generate(prompts, attention_mask=mask, do_sample=True, max_new_tokens=4)


@habit("language", tolerance=1e-2)
def the_trainer_in_bfloat16(wrap):
    need("transformers", "accelerate")
    need_bfloat16()
    import transformers as hf

    model = wrap(small_llama())
    rows = [{"input_ids": ids, "labels": ids} for ids in words(64).cpu()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            per_device_train_batch_size=8 // len({*gpus(2)}) if wrap.splits else 8,
            gradient_accumulation_steps=2,
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            bf16=True,
            report_to=[],
            disable_tqdm=True,
        )
        if not wrap.splits:  # Or Trainer would use `nn.DataParallel` on all the GPUs that it sees.
            arguments._n_gpu = 1
        trainer = hf.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    for name in "loss", "grad_norm":
        yield torch.tensor([log[name] for log in trainer.state.log_history if name in log])


# Compilers. Without Triton the graphs are only traced.


def compiled(model, **options):
    return torch.compile(model, **(options if HAS_TRITON else {"backend": "eager"}))


@habit("compiled")
def compiled_with_batchnorm(wrap):
    called = compiled(model := wrap(convolutions()))
    return train(model, lambda _: error_of(called(images())))


@habit("compiled", tolerance=5e-3)
def compiled_into_cuda_graphs(wrap):
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(2)]
    model = wrap(nn.Sequential(nn.Embedding(WORDS, 32), *layers, nn.Linear(32, 5)))
    called = compiled(model, mode="reduce-overhead")
    return train(model, lambda _: error_of(called(words())))


class FlexAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 3 * 32)

    def forward(self, x):
        from torch.nn.attention.flex_attention import flex_attention

        heads = self.project(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind()
        return (torch.compile(flex_attention) if HAS_TRITON else flex_attention)(*heads, _capped)


def _capped(score, row, head, query, key):
    return 5 * (score / 5).tanh() - 0.05 * (query - key).abs()


@habit("flex", tolerance=5e-3)
def flex_attention(wrap):
    model = wrap(FlexAttention())
    return train(model, lambda _: error_of(model(torch.randn(8, 128, 32).cuda())))


# The optimizer's step. Real kernels have to round alike on both replicas, or workers stop stepping.


def accumulate(model, kind, **options):
    """Yield the weights after each step of a loop that accumulates, scales and clips."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cuda")
    for _ in range(STEPS):
        for _ in range(2):
            scaler.scale(error_of(model(images()))).backward()
        scaler.unscale_(optimizer)
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        yield joined(model.parameters())
    yield joined(state["exp_avg"].cpu() for state in optimizer.state_dict()["state"].values())
    if hasattr(model, "no_sync"):
        facts = abreast.report(model).to_dict()["optimizer"]
        assert facts[kind] >= STEPS - 1, facts
        assert facts["reason"] is None, facts
        assert facts["reductions"] == STEPS + 1, facts


@habit("step")
def workers_repeat_a_fused_step(wrap):
    return accumulate(wrap(convolutions()), "repeated_steps", fused=True)


@habit("step")
def workers_repeat_a_foreach_step_in_channels_last(wrap):
    model = convolutions().to(
        memory_format=torch.preserve_format if PRETEND else torch.channels_last
    )
    return accumulate(wrap(model), "repeated_steps", foreach=True)


@habit("step")
def a_sharded_fused_step(wrap):
    return accumulate(wrap(convolutions(), shard_optimizer=True), "sharded_steps", fused=True)


@habit("step")
def a_loss_on_large_logits(wrap):
    model = wrap(nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 1 << 14)))

    def loss_at(_):
        ids = words(rows=16, length=20)
        return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    yield from train(model, loss_at)
    # The kernels of pretend GPUs take writable pointers, which looks like an edit of the logits.
    if hasattr(model, "no_sync") and not PRETEND:
        call = abreast.report(model).to_dict()["calls"][0]
        assert call["results_on_replicas"] == STEPS - 2, call

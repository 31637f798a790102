"""Hugging Face models with labels, padding and default settings are split at the top call."""

import time

import pytest
import torch
import transformers as hf

from tests.support.training import train

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
TEXT = {**SIZES, "num_hidden_layers": 2, "vocab_size": 50}


def text(rows, length):
    ids = torch.randint(3, 50, (rows, length))
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def images(rows, _):
    return {"pixel_values": torch.randn(rows, 3, 8, 8), "labels": torch.randint(2, (rows,))}


def gpt2():
    config = hf.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
    )
    return hf.GPT2LMHeadModel(config)


def t5():
    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config)


def vit():
    config = hf.ViTConfig(**SIZES, num_hidden_layers=2, image_size=8, patch_size=4)
    return hf.ViTForImageClassification(config)


MODELS = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), text),
    "gpt2": (gpt2, text),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), text),
    "t5": (t5, text),
    "vit": (vit, images),
}


@pytest.mark.parametrize("name", MODELS)
def test_fine_tuning(parity, setup, name):
    make, batch = MODELS[name]

    @parity(tolerance=1e-5)  # These models compute norms and losses in float32.
    def script(wrap):
        model = wrap(make().train(setup.alike), exact_random=setup.alike)
        for size in ((12, 6), (12, 6), (7, 7)):
            yield from train(model, lambda size=size: model(**batch(*size)).loss, steps=1)
        output = model.eval()(**batch(12, 5))
        cache = getattr(output, "past_key_values", None)
        yield type(output), output.logits, type(cache), cache and cache.get_seq_length()

    assert script.split_calls == {type(script.models[0]).__name__}


def test_hidden_states_that_the_model_collects_with_hooks(parity):
    @parity(work="shared", tolerance=1e-5)
    def script(wrap):
        model = wrap(MODELS["bert"][0]().eval())
        for _ in range(3):
            yield model(**text(12, 6), output_hidden_states=True).hidden_states

    assert script.split_calls == {"BertForMaskedLM"}


def test_those_hooks_see_whole_batches_when_the_top_call_is_refused(parity):
    @parity(work="shared", warns="hook", tolerance=1e-5)
    def script(wrap):
        model = wrap(MODELS["bert"][0]().eval())
        model.bert.embeddings.register_forward_hook(lambda *_: time.time() and None)
        for _ in range(3):
            yield model(**text(12, 6), output_hidden_states=True).hidden_states


DECODINGS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 9},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
}


@pytest.mark.parametrize(
    ("name", "decoding"), [*(("llama", d) for d in DECODINGS), ("t5", "beams")]
)
def test_generate_is_shared_with_the_one_line_alone(parity, setup, name, decoding):
    if decoding == "sampling" and not setup.alike:
        pytest.skip("these devices draw other numbers from one seed")

    @parity(tolerance=1e-5)
    def script(wrap):
        model = wrap(MODELS[name][0]().eval())
        for length in (4, 5):
            ids = torch.randint(3, 50, (6, length))
            mask = torch.arange(length) >= torch.randint(3, (6, 1))
            options = {"max_new_tokens": 4, "pad_token_id": 0, **DECODINGS[decoding]}
            tokens = model.generate(ids, attention_mask=mask.long(), **options)
            yield tokens, torch.is_grad_enabled(), torch.rand(())
        yield from train(model, lambda: model(**text(12, 6)).loss, steps=1)

    assert f"{type(script.models[0]).__name__}.generate" in script.split_calls


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_gradient_checkpointing(parity):
    @parity(tolerance=1e-5)
    def script(wrap):
        model = MODELS["llama"][0]()
        model.gradient_checkpointing_enable()
        wrap(model)
        yield from train(model, lambda: model(**text(12, 6)).loss)

    assert script.split_calls == {"LlamaForCausalLM"}

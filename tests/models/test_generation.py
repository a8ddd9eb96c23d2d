"""These tests check that `generate` gives the same results with and without a cache."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

from tests.models.tools import encoders, gradients, random_batch, small_model
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.models.caching import CACHE_NAME
from tilt_hf.models.encoders import ENCODERS, EncoderSpec

STATIC = {"cache_implementation": "static"}


class RunningMean(nn.Module):
    """A causal encoder that declares no cache."""

    def __init__(self, config):
        super().__init__()
        self.layer = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, tokens, packing, trace=None):
        sums = [group.unpad(group.pad(part).cumsum(1)) for group, part in packing.split(tokens)]
        return self.layer(torch.cat(sums) / (packing.positions[:, None] + 1)).sin()


@pytest.fixture(params=["transformer", "lstm", "uncached"])
def model(request, monkeypatch):
    entry = EncoderSpec(name="uncached", title="Uncached", import_path=f"{__name__}:RunningMean")
    monkeypatch.setitem(ENCODERS, "uncached", entry)
    return small_model(request.param, eos_token_id=None, tie_word_embeddings=False)


def prompts(lengths=(3, 6), side="left"):
    batch = random_batch(lengths, side)
    del batch["labels"]
    return batch


def seeded(model, **arguments):
    torch.manual_seed(3)
    return model.generate(**{"max_new_tokens": 6} | arguments)


def test_greedy_search_equals_a_plain_loop(model):
    """The test generates enough tokens to outgrow the cache's first buffer."""
    batch = prompts()
    generated = model.generate(**batch, max_new_tokens=70)
    for row, mask in enumerate(batch["attention_mask"].bool()):
        ids = torch.cat([batch["input_ids"][row, mask], generated[row, -70:]])
        assert model(ids[None]).logits[0, -71:-1].argmax(1).tolist() == ids[-70:].tolist()
    assert len(generated[0].unique()) > 3


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2, "eos_token_id": [3, 4, 5]},
        {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "do_sample": True},
    ],
)
def test_the_cache_changes_no_token_and_no_score(model, settings, side):
    asked = prompts(side=side) | settings | {"return_dict_in_generate": True, "output_logits": True}
    cached, plain = (seeded(model, **asked, use_cache=use_cache) for use_cache in (True, False))
    assert cached.sequences.equal(plain.sequences)
    assert_close(cached.logits, plain.logits)


@pytest.mark.parametrize(
    "settings", [STATIC, {"prefill_chunk_size": 4}, STATIC | {"prefill_chunk_size": 4}]
)
def test_other_ways_to_fill_a_cache(model, settings):
    assert seeded(model, **prompts(), **settings).equal(seeded(model, **prompts()))


@encoders
def test_a_step_reads_one_token(encoder):
    model = small_model(encoder, eos_token_id=None)
    lengths = []
    model.tilt.encoder.register_forward_hook(lambda *call: lengths.append(call[2].shape[:-1]))
    seeded(model, **prompts())
    assert lengths == [(2, 6)] + [(2, 1)] * 5


def test_settings_that_read_a_tokenizer_of_whole_words():
    model = small_model(eos_token_id=36, tie_word_embeddings=False)
    tokenizer = word_tokenizer([f"w{number:02}" for number in range(5, 37)])
    asked = {"input_ids": torch.tensor([[2, 8, 9]]), "tokenizer": tokenizer}
    asked["prefix_allowed_tokens_fn"] = lambda _, ids: [int(ids[-1]) + 1]
    for strings, last in ((["w12"], 12), ("1 w12 w", 13), (["w09", "w14"], 14), ("no", 15)):
        assert seeded(model, **asked, stop_strings=strings)[0, -1] == last
    del asked["prefix_allowed_tokens_fn"]
    healed = (
        seeded(model, **asked, token_healing=True, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert torch.equal(*healed)


def test_a_prompt_of_embeddings(model):
    batch = prompts()
    embeds = model.get_input_embeddings()(batch["input_ids"])
    generated = seeded(model, inputs_embeds=embeds, attention_mask=batch["attention_mask"])
    assert generated.equal(seeded(model, **batch)[:, 6:])


def test_guidance_mixes_the_logits_of_two_prefixes(model):
    ids = torch.tensor([[2, 8, 9]])
    negative = torch.tensor([[2, 20]])
    generated = seeded(model, input_ids=ids, guidance_scale=3.0, negative_prompt_ids=negative)
    for _ in range(6):
        positive_scores, negative_scores = (
            model(prefix).logits[:, -1].log_softmax(1) for prefix in (ids, negative)
        )
        token = (negative_scores + 3 * (positive_scores - negative_scores)).argmax(1, keepdim=True)
        ids = torch.cat([ids, token], 1)
        negative = torch.cat([negative, token], 1)
    assert generated.equal(ids)


def test_drafts_change_no_token(model):
    asked = {"input_ids": torch.tensor([[2, 8, 9, 8, 9, 8]]), "max_new_tokens": 10}
    shape = {"vocab_size": 37, "n_embd": 8, "n_layer": 1, "n_head": 2}
    gpt2 = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=2, eos_token_id=None)).eval()
    expected = seeded(model, **asked)
    for assistant in (gpt2, copy.deepcopy(model), small_model("lstm", eos_token_id=None)):
        assert seeded(model, **asked, assistant_model=assistant).equal(expected)
    assert seeded(model, **asked, prompt_lookup_num_tokens=3).equal(expected)
    assert seeded(gpt2, **asked, assistant_model=model).equal(seeded(gpt2, **asked))


def test_a_returned_cache_is_continued_and_copied(model):
    ids = torch.tensor([[2, 8, 9]])
    first = seeded(model, input_ids=ids, return_dict_in_generate=True)
    for more in ([[11, 12]], [[13]]):
        longer = torch.cat([first.sequences, torch.tensor(more)], 1)
        cache = {CACHE_NAME: copy.deepcopy(first[CACHE_NAME])}
        asked = {"input_ids": longer, "attention_mask": torch.ones_like(longer)}
        assert seeded(model, **asked, **cache).equal(seeded(model, **asked))


@pytest.mark.parametrize("use_cache", [None, True])
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_a_batch_in_parts_has_the_outputs_and_gradients_of_the_whole(model, use_cache, name):
    ids, mask = prompts((9, 2, 6)).values()
    mask[0, 4:6] = 0
    asked = {"output_hidden_states": True, "output_attentions": True}
    whole = model(ids, mask, **asked)
    cache = None
    parts = []
    for start, stop in ((0, 4), (4, 5), (5, 9)):
        part = model(
            ids[:, start:stop], mask[:, :stop], use_cache=use_cache, **asked, **{name: cache}
        )
        cache = part[CACHE_NAME]
        parts.append(part.logits)
        assert_close(
            part.hidden_states, tuple(tensor[:, start:stop] for tensor in whole.hidden_states)
        )
        weights = [tensor[:, :, start:stop, :stop] for tensor in whole.attentions or ()]
        assert_close(part.attentions or (), weights)
    assert_close(torch.cat(parts, 1), whole.logits)
    losses = (tensor.square().mean() for tensor in (torch.cat(parts, 1), whole.logits))
    assert_close(*(gradients(model, loss) for loss in losses))


@encoders
@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_half_precision_stays_close(encoder, how):
    model = small_model(encoder, eos_token_id=None)
    batch = prompts()
    asked = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    asked |= {"prefix_allowed_tokens_fn": lambda *_: [7]}
    expected = model.generate(**batch, **asked).logits
    model = model.bfloat16() if how == "weights" else model
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        assert_close(model.generate(**batch, **asked).logits, expected, atol=0.15, rtol=0)


def test_a_hook_on_an_lstm_runs_in_each_step():
    model = small_model("lstm", eos_token_id=None)
    calls = []
    expected = seeded(model, **prompts())
    model.tilt.encoder.layers[0].forwards.register_forward_hook(lambda *_: calls.append(1))
    assert seeded(model, **prompts()).equal(expected)
    assert len(calls) == 6 + 5


@encoders
def test_gradient_checkpointing_never_writes_to_a_cache_twice(encoder):
    model = small_model(encoder, eos_token_id=None).train()
    batch = random_batch()
    expected = gradients(model, model(**batch).loss)
    tokens = seeded(model, **prompts())
    model.gradient_checkpointing_enable()
    assert_close(gradients(model, model(**batch, use_cache=True).loss), expected)
    assert seeded(model, **prompts()).equal(tokens)
    with pytest.raises(ValueError, match="gradient_checkpointing"):
        model(**batch, past_key_values=DynamicCache())


def test_what_cannot_work_is_refused_by_name():
    model = small_model()
    ids = torch.tensor([[2, 8, 3]])
    with pytest.raises(ValueError, match="add_eos"):
        seeded(model, input_ids=ids)
    with pytest.raises(NotImplementedError, match="paged"):
        model.generate(ids, cache_implementation="paged")
    cache = model(ids, use_cache=True)[CACHE_NAME]
    with pytest.raises(ValueError, match="attention_mask"):
        model(ids, torch.ones_like(ids), past_key_values=cache)
    with pytest.raises(ValueError, match="bidirectional"):
        small_model(bidirectional=True)(ids, past_key_values=cache)

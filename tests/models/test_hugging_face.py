"""The models behave like any others of `transformers`."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.models.tools import directions, encoders, random_batch, small_model
from tilt_hf import TiltConfig, TiltForCausalLM, TiltForMaskedLM, TiltModel


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_defaults_have_the_papers_parameter_counts():
    transformer = TiltModel(TiltConfig()).encoder
    lstm = TiltModel(TiltConfig("lstm")).encoder
    assert (count(transformer.layers), count(transformer.final_norm)) == (2_169_900, 600)
    assert (count(lstm), TiltConfig("lstm").lstm_hidden_size) == (2_177_076, 294)
    both_ways = TiltModel(TiltConfig("lstm", bidirectional=True)).encoder
    assert count(both_ways) == pytest.approx(2_169_900, rel=0.015)


def test_initialisation():
    model = TiltForCausalLM(TiltConfig())
    matrix = model.tilt.encoder.layers[0].feed_forward[0].weight
    assert model.lm_head.weight.std().item() == pytest.approx(300**-0.5, rel=0.01)
    assert matrix.std().item() == pytest.approx((2 / 900) ** 0.5, rel=0.01)
    assert not model.lm_head.bias.any()


@encoders
@directions
@pytest.mark.parametrize("tied", [True, False])
def test_a_step_a_resize_a_save_and_a_load(encoder, bidirectional, tied, tmp_path):
    model = small_model(encoder, bidirectional, tie_word_embeddings=tied)
    batch = random_batch()
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    before = model(**batch).logits
    model.resize_token_embeddings(41)
    model.save_pretrained(tmp_path)

    auto = transformers.AutoModelForMaskedLM if bidirectional else transformers.AutoModelForCausalLM
    loaded = auto.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    assert loaded.lm_head.bias.shape == (41,)
    assert_close(loaded(**batch).logits[..., :37], before)
    bare = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(bare.state_dict(), model.tilt.state_dict())


def test_an_lstm_whose_weights_share_one_buffer_saves_whole(tmp_path):
    model = small_model("lstm")
    parameters = list(model.tilt.encoder.layers[0].parameters())
    buffer = torch.cat([parameter.detach().flatten() for parameter in parameters])  # as in cuDNN
    for parameter, part in zip(
        parameters, buffer.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.data = part.view_as(parameter)
    model.save_pretrained(tmp_path)
    assert_close(TiltForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@encoders
def test_the_text_generation_pipeline(encoder, pretrained):
    generate = transformers.pipeline("text-generation", str(pretrained(encoder).output_dir))
    [output] = generate("<1 <2", max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert output["generated_text"].split()[:2] == ["<1", "<2"]
    assert len(output["generated_text"].split()) == 6


@encoders
def test_the_fill_mask_pipeline(encoder, pretrained):
    fill = transformers.pipeline("fill-mask", str(pretrained(encoder, "mlm").output_dir))
    ids = fill.tokenizer("<1 <mask>1>", return_tensors="pt")
    assert ids["input_ids"].tolist() == [[2, 7, 4, 8, 3]]
    expected = fill.model(**ids).logits[0, 2].softmax(0).max().item()
    assert fill("<1 <mask> 1>")[0]["score"] == pytest.approx(expected)


@encoders
def test_hidden_states(encoder):
    model = small_model(encoder).tilt
    batch = random_batch()
    del batch["labels"]
    output = model(**batch, output_hidden_states=True)
    assert [state.shape[:2] for state in output.hidden_states] == [(5, 30)] * 3
    assert_close(output.hidden_states[-1], output.last_hidden_state)
    assert model(**batch).hidden_states is None
    assert_close(model(**batch, return_dict=False), (output.last_hidden_state,))
    embeds = model.embeddings(batch.pop("input_ids"))
    assert_close(model(**batch, inputs_embeds=embeds).last_hidden_state, output.last_hidden_state)


@directions
def test_attentions_line_up_with_the_padded_batch(bidirectional):
    model = small_model(bidirectional=bidirectional)
    batch = random_batch(side="left")
    attentions = model(**batch, output_attentions=True).attentions
    alone = model(batch["input_ids"][:1, -9:], output_attentions=True).attentions
    assert len(attentions) == 2
    assert_close(attentions[1][0, :, -9:, -9:], alone[1][0])
    assert_close(attentions[1].sum(-1), batch["attention_mask"][:, None].expand(5, 3, 30).float())
    assert bool(attentions[1].triu(1).any()) == bidirectional


@encoders
def test_there_is_no_length_limit(encoder):
    assert small_model(encoder)(torch.full((1, 1500), 7)).logits.isfinite().all()


def test_a_head_that_does_not_fit_the_body_is_refused():
    with pytest.raises(ValueError, match="bidirectional=False"):
        TiltForCausalLM(TiltConfig(bidirectional=True))
    with pytest.raises(ValueError, match="bidirectional=True"):
        TiltForMaskedLM(TiltConfig())


def test_a_newer_checkpoint_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "tilt", "format_version": 99}))
    with pytest.raises(ValueError, match=r"\b99\b"):
        transformers.AutoConfig.from_pretrained(tmp_path)

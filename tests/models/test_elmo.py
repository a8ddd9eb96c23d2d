import json

import h5py
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from tilt_hf import ElmoConfig, TiltError, convert_elmo
from tilt_hf.cli.main import main
from tilt_hf.data.tokenizing.elmo import elmo_tokenizer
from tilt_hf.models import ElmoForBidirectionalLM, ElmoForSequenceClassification
from tilt_hf.models.elmo_layers import spell


@pytest.fixture(scope="module")
def converted(shared_data, tmp_path_factory):
    fixture, folder = shared_data("elmo_fixture"), tmp_path_factory.mktemp("elmo")
    files = [str(fixture / name) for name in ("options.json", "lm_weights.hdf5")]
    assert main(["convert-elmo", *files, "--output_dir", str(folder)]) == 0
    return fixture, AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_it_matches_allennlps_activations(converted):
    fixture, model, tokenizer = converted
    streams, states = json.loads((fixture / "sentences.json").read_text()), None
    for index, sentences in enumerate(zip(*streams, strict=True)):
        output = model(
            **tokenizer(list(sentences), padding=True, return_tensors="pt"), states=states
        )
        states = output.states
        for stream, sentence in enumerate(sentences):
            with h5py.File(fixture / f"lm_embeddings_{stream}.hdf5") as file:
                expected = torch.cat(list(torch.from_numpy(file[str(index)][...])), 1)
            found = output.last_hidden_state[stream, 1 : 1 + len(sentence.split())]
            assert_close(found, expected, atol=1e-5, rtol=0)


def test_it_matches_allennlps_word_vectors(converted):
    fixture, model, tokenizer = converted
    words = (fixture / "vocab_test.txt").read_text("utf-8").split()
    ids = [
        [tokenizer.convert_tokens_to_ids(word)]
        if word in ("<S>", "</S>")
        else tokenizer(word, add_special_tokens=False).input_ids
        for word in words
    ]
    vectors = model(torch.tensor([[token for row in ids for token in row]])).hidden_states[0][
        0, :, :16
    ]
    with h5py.File(fixture / "elmo_token_embeddings.hdf5") as file:
        assert_close(vectors, torch.from_numpy(file["embedding"][...]), atol=1e-5, rtol=0)


def test_files_that_do_not_belong_together_are_refused(converted, tmp_path):
    fixture = converted[0]
    (tmp_path / "options.json").write_text(
        (fixture / "options.json").read_text().replace(": 64", ": 32")
    )
    with pytest.raises(TiltError, match="does not hold the weights"):
        convert_elmo(tmp_path / "options.json", fixture / "lm_weights.hdf5", tmp_path / "out")
    with pytest.raises(TiltError, match="is not empty"):
        convert_elmo(fixture / "options.json", fixture / "lm_weights.hdf5", tmp_path)


def test_a_word_is_its_bytes_between_two_marks():
    ids = elmo_tokenizer()("é\x00 abcdefg", return_tensors="pt").input_ids
    assert spell(ids, ids >= 0, 6)[0].tolist() == [
        [258, 256, 259, 260, 260, 260],
        [258, 195, 169, 0, 259, 260],
        [258, 97, 98, 99, 100, 259],
        [258, 257, 259, 260, 260, 260],
    ]


def small(model_class):
    torch.manual_seed(0)
    return model_class(ElmoConfig(hidden_size=8, vocab_size=20, dropout=0)).eval()


def test_neither_direction_sees_the_word_that_it_predicts():
    model, tokenizer = small(ElmoForBidirectionalLM), elmo_tokenizer()

    def loss(text, column):
        inputs = tokenizer(text, return_tensors="pt")
        labels = torch.full_like(inputs.input_ids, -100)
        labels[0, column] = 7
        scored = model.score_tokens(**inputs, labels=labels)[0]
        assert_close(scored[0, column], model(**inputs, labels=labels).loss)
        return scored.sum().item()

    assert loss("a bb c", 3) == pytest.approx(loss("a xyz c", 4), abs=1e-6)
    for other in ("x bb c", "a bb x"):
        assert loss("a bb c", 3) != pytest.approx(loss(other, 3), abs=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_class(side):
    model, tokenizer, texts = (
        small(ElmoForSequenceClassification),
        elmo_tokenizer(),
        ["a", "bb c ddd"],
    )
    together = model(
        **tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    ).logits
    assert_close(
        together, torch.cat([model(**tokenizer(t, return_tensors="pt")).logits for t in texts])
    )

import json
import random
import re

import h5py
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from tilt_hf import ElmoConfig, ElmoModel, TiltError, convert_elmo, transplant
from tilt_hf.cli.main import main
from tilt_hf.data.tokenizers import elmo_tokenizer
from tilt_hf.models import ElmoForBidirectionalLM, ElmoForSequenceClassification
from tilt_hf.models.elmo_layers import spell


@pytest.fixture(scope="module")
def converted(shared_data, tmp_path_factory):
    fixture = shared_data("elmo_fixture")
    folder = tmp_path_factory.mktemp("elmo")
    files = [str(fixture / name) for name in ("options.json", "lm_weights.hdf5")]
    assert main(["convert-elmo", *files, "--output_dir", str(folder)]) == 0
    return fixture, AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_it_matches_allennlps_activations(converted):
    fixture, model, tokenizer = converted
    streams = json.loads((fixture / "sentences.json").read_text())
    states = None
    for index, sentences in enumerate(zip(*streams, strict=True)):
        output = model(
            **tokenizer(list(sentences), padding=True, return_tensors="pt"), states=states
        )
        states = output.states
        for stream, sentence in enumerate(sentences):
            with h5py.File(fixture / f"lm_embeddings_{stream}.hdf5") as file:
                expected = torch.cat(list(torch.from_numpy(file[str(index)][...])), 1)
            actual = output.last_hidden_state[stream, 1 : 1 + len(sentence.split())]
            assert_close(actual, expected, atol=1e-5, rtol=0)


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
    with pytest.raises(TiltError, match=r"lm_weights\.hdf5"):
        convert_elmo(tmp_path / "options.json", fixture / "lm_weights.hdf5", tmp_path / "out")
    with pytest.raises(TiltError, match=re.escape(str(tmp_path))):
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
    model = small(ElmoForBidirectionalLM)
    tokenizer = elmo_tokenizer()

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
    model = small(ElmoForSequenceClassification)
    tokenizer = elmo_tokenizer()
    texts = ["a", "bb c ddd"]
    together = model(
        **tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    ).logits
    assert_close(
        together, torch.cat([model(**tokenizer(t, return_tensors="pt")).logits for t in texts])
    )


def word_by_word(model, text):
    """Return ELMo's last layer for one text, computed one word at a time with no shortcuts."""
    ids = elmo_tokenizer()(text, return_tensors="pt").input_ids
    config = model.config
    cnn = model.characters
    characters = cnn.embeddings(spell(ids, ids >= 0, config.max_word_length)[0]).mT
    words = torch.cat([layer(characters).amax(2) for layer in cnn.convolutions], 1).relu()
    for highway in cnn.highways:
        transformed, gate = highway(words).chunk(2, dim=1)
        words = torch.lerp(words, transformed.relu(), gate.sigmoid())
    halves = []
    for stack, order in zip(model.encoder.directions, (1, -1), strict=True):
        layer = list(cnn.projection(words))[::order]
        for depth, lstm in enumerate(stack):
            output = torch.zeros(config.hidden_size)
            cells = torch.zeros(config.intermediate_size)
            for position, word in enumerate(layer):
                gates = lstm.from_input(word) + lstm.from_state(output)
                admit, candidate, keep, emit = gates.chunk(4)
                cells = (keep + 1).sigmoid() * cells + admit.sigmoid() * candidate.tanh()
                cells = cells.clamp(-config.cell_clip, config.cell_clip)
                output = lstm.projection(emit.sigmoid() * cells.tanh())
                output = output.clamp(-config.projection_clip, config.projection_clip)
                layer[position] = output + word if depth else output
        halves.append(torch.stack(layer[::order]))
    return torch.cat(halves, 1)


@pytest.mark.parametrize("longest_word", [1, 5, 60])
def test_a_batch_has_the_outputs_and_gradients_of_its_slow_twin(longest_word):
    torch.manual_seed(0)
    draw = random.Random(longest_word)
    config = ElmoConfig(hidden_size=32, intermediate_size=8, cell_clip=0.4, projection_clip=0.1)
    model = ElmoModel(config).eval()
    texts = [
        " ".join(
            "".join(draw.choices("abc", k=draw.randint(1, longest_word))) for _ in range(words)
        )
        for words in (2, 6, 1, 6, 3)
    ]
    fast = model(**elmo_tokenizer()(texts, padding=True, return_tensors="pt")).last_hidden_state
    slow = torch.nn.utils.rnn.pad_sequence([word_by_word(model, text) for text in texts], True)
    assert_close(fast, slow)
    weights = torch.randn_like(fast)
    parameters = list(model.parameters())
    assert_close(*(torch.autograd.grad(states, parameters, weights) for states in (fast, slow)))


def test_a_classifiers_config_has_no_id_beyond_its_vocabulary():
    """ELMo's `vocab_size` counts predicted words, and transformers warns about any larger id."""
    model = transplant(small(ElmoForBidirectionalLM), elmo_tokenizer(), task="classify")
    assert model.config.vocab_size == 20
    assert not [
        name
        for name, value in model.config.to_dict().items()
        if name.endswith("_token_id") and value
    ]

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.models.tools import encoders, gradients
from tilt_hf import TiltConfig, TiltForDependencyParsing
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.models.parser import parser_inputs
from tilt_hf.models.spanning_tree import best_trees

TOKENIZER = word_tokenizer(["the", "cat"], add_eos=True, lowercase=True)
SENTENCES = [["The", "cat", "sat", "10 000", "times"], ["cat"], ["the", "猫", "cat"]]
HEADS = [[2, 3, 0, 5, 3], [0], [3, 3, 0]]
LABELS = [[1, 2, 0, 1, 2], [0], [1, 1, 0]]


def is_tree(heads):
    """Return whether exactly one word is under the root, and every word descends from it."""
    met = [word for word, head in enumerate(heads, 1) if head == 0]
    if len(met) != 1:
        return False
    for parent in met:
        met += [word for word, head in enumerate(heads, 1) if head == parent]
    return len(met) == len(heads)


@cache
def all_trees(words):
    return np.array([heads for heads in product(range(words + 1), repeat=words) if is_tree(heads)])


def test_the_enumeration_has_cayleys_count():
    assert [len(all_trees(words)) for words in range(1, 6)] == [n ** (n - 1) for n in range(1, 6)]


def masked(scores, sizes):
    for row, size in enumerate(sizes):
        scores[row, :, size:] = -np.inf
        np.fill_diagonal(scores[row], -np.inf)
    return scores


@pytest.mark.parametrize("kind", ["plain", "ties", "many roots", "no root", "pairs", "huge"])
def test_the_tree_is_the_best_one_found_by_enumeration(kind):
    generator = np.random.default_rng(0)
    sizes = generator.integers(2, 8, 200).tolist()
    scores = generator.normal(size=(200, 7, 7)).astype(np.float32)
    scores[:, :, 0] += {"many roots": 5, "no root": -5}.get(kind, 0)
    scores = {"ties": scores.round(), "pairs": scores + 3 * scores.mT, "huge": scores * 1e9}.get(
        kind, scores
    )
    scores = masked(scores, sizes)
    for table, size, tree in zip(
        scores.astype(float), sizes, best_trees(scores, sizes), strict=True
    ):
        words = np.arange(1, size)
        assert is_tree(tree)
        assert table[words, tree].sum() == pytest.approx(
            table[words, all_trees(size - 1)].sum(1).max()
        )


def test_a_long_sentence_of_cycles_is_a_tree():
    scores = np.random.default_rng(0).normal(size=(1, 300, 300))
    assert is_tree(best_trees(masked(scores + scores.mT, [300]), [300])[0])


def parser(encoder):
    torch.manual_seed(0)
    labels = {"id2label": {0: "root", 1: "a", 2: "b"}}
    config = TiltConfig(
        encoder, 7, 12, 2, 3, dropout=0, bidirectional=True, characters="acehst", **labels
    )
    model = TiltForDependencyParsing(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model.eval()


def batch_of(rows):
    batch = parser_inputs([SENTENCES[row] for row in rows], TOKENIZER, "acehst")
    for name, table in (("heads", HEADS), ("labels", LABELS)):
        batch[name] = torch.full_like(batch["input_ids"], -100)
        for index, row in enumerate(rows):
            batch[name][index, 1 : 1 + len(table[row])] = torch.tensor(table[row])
    return batch


def plain_loss(model, row):
    """Return one sentence's loss, by scoring every relation for every possible head."""
    batch = batch_of([row])
    heads = batch.pop("heads")[0, 1:-1]
    labels = batch.pop("labels")[0, 1:-1]
    states = model.tilt(**batch).last_hidden_state[0, :-1]
    dependent, head, label_dependent, label_head = model.roles(states).split(model.role_sizes, -1)
    arcs = dependent @ model.arc_scorer.weight.T @ head.T + head @ model.arc_scorer.bias
    arcs = arcs + torch.diag(torch.full((len(states),), -torch.inf))
    weight = torch.cat([model.label_scorer.weight, model.label_scorer.bias[:, None]], 1)
    dependent_features, head_features = (
        torch.cat([x, torch.ones(len(x), 1)], 1) for x in (label_dependent, label_head)
    )
    relations = torch.einsum(
        "di,lji,hj->dhl", dependent_features, weight.view(3, 5, 5), head_features
    )
    words = torch.arange(1, len(states))
    return -(
        arcs.log_softmax(1)[words, heads] + relations.log_softmax(2)[words, heads, labels]
    ).sum()


@encoders
def test_the_loss_equals_the_plain_one_however_the_batch_is_split(encoder):
    model = parser(encoder)
    plain = sum(plain_loss(model, row) for row in range(3)) / 9
    split = sum(model(**batch_of(rows), num_items_in_batch=9).loss for rows in ([1], [0, 2]))
    expected = gradients(model, plain)
    for loss in (model(**batch_of([0, 1, 2])).loss, split):
        assert_close(loss, plain)
        assert_close(gradients(model, loss), expected, rtol=1e-3, atol=1e-5)


def test_a_word_is_the_last_state_of_each_direction():
    characters = parser("lstm").tilt.characters
    spellings = torch.tensor([[2, 0, 0], [3, 4, 5], [6, 2, 0]])
    for spelling, vector in zip(spellings, characters(spellings), strict=True):
        inputs = characters.embeddings(spelling[spelling > 0]) * 2
        ends = (
            characters.lstm.forwards(inputs)[0][-1],
            characters.lstm.backwards(inputs.flip(0))[0][-1],
        )
        assert_close(vector, torch.cat(ends))


@encoders
def test_a_parse_does_not_depend_on_its_batch_and_only_its_root_is_root(encoder):
    model = parser(encoder)
    parses = model.parse(SENTENCES, TOKENIZER)
    assert parses == [model.parse([words], TOKENIZER)[0] for words in SENTENCES]
    for heads, relations in parses:
        assert is_tree(heads)
        assert [head == 0 for head in heads] == [name == "root" for name in relations]


def test_the_papers_sizes():
    model = TiltForDependencyParsing(TiltConfig(characters="a"))
    assert (model.tilt.embeddings.embedding_dim, model.config.character_size) == (200, 100)
    assert model.role_sizes == [500, 500, 100, 100]
    assert not model.arc_scorer.weight.any()

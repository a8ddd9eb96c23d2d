"""The tasks for comparing architectures, against solvers that read only their text."""

from collections import Counter
from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tests.oracles.languages import SOLVERS
from tilt_hf import Curriculum, Stage, TiltError, check_contract
from tilt_hf.cli.main import main
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.load import open_source
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.data.pretraining.sources import language_for
from tilt_hf.synthetic.registry import SEQUENCE_TASKS, get_language
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE

STATE_TRACKING = ["parity_check", "cycle_navigation", "modular_arithmetic"]
ANY_LENGTHS = st.sampled_from(["1", "2", "1-9", "3:1,200:1"])
SETTINGS = {
    "mqar": {
        "vocab_size": st.sampled_from([26, 27, 8192]),
        "lengths": st.sampled_from(["12", "12-70", "13:1,199:1"]),
        "num_kv_pairs": st.integers(0, 3),
        "gap_exponent": st.sampled_from([0, 0.99, 20]),
    },
    "noisy_recall": {
        "vocab_size": st.sampled_from([20, 21, 5000]),
        "lengths": st.sampled_from(["4", "4-21", "5:1,200:1"]),
        "frac_noise": st.sampled_from([0, 0.2, 1]),
        "noise_vocab_size": st.sampled_from([1, 16]),
    },
    "selective_copying": {
        "vocab_size": st.sampled_from([4, 16]),
        "lengths": st.sampled_from(["9", "9-30", "10:1,200:1"]),
        "num_tokens_to_copy": st.integers(1, 4),
    },
    "parity_check": {"lengths": ANY_LENGTHS},
    "cycle_navigation": {"lengths": ANY_LENGTHS, "cycle_length": st.sampled_from([2, 5, 300])},
    "modular_arithmetic": {"lengths": ANY_LENGTHS, "modulus": st.sampled_from([2, 5, 6, 100])},
}


def problems(task, count, start=0):
    """Return each row as its words and its answers, with None where nothing is scored."""
    answers = {IGNORE: None} | dict(enumerate(task.words, FIRST_WORD_ID))
    return [
        (row["text"].split(), [answers[label] for label in row["labels"]])
        for row in task.rows("train", start, start + count)
    ]


def assert_follows(counts, probabilities):
    assert counts.keys() <= probabilities.keys()
    expected = [counts.total() * probability for probability in probabilities.values()]
    assert chisquare([counts[outcome] for outcome in probabilities], expected).pvalue > 0.001


@pytest.mark.parametrize("name", SEQUENCE_TASKS)
@given(data=st.data(), seed=st.integers(0, 2**40), start=st.integers(0, 2**40))
def test_a_solver_that_sees_only_earlier_words_gives_every_label(name, data, seed, start):
    task = get_language(name, seed=seed, **data.draw(st.fixed_dictionaries(SETTINGS[name])))
    rows = problems(task, 4, start)
    for words, answers in rows:
        solved = [SOLVERS[name](words[:end], **task.options) for end in range(1, len(words))]
        assert answers == [None, *solved]
        assert any(answers)
        assert len(words) <= task.longest
    assert problems(task, 1, start + 3) == rows[3:]


@pytest.mark.parametrize("name", sorted(SEQUENCE_TASKS.keys() - {"noisy_recall"}))
def test_no_answer_is_written_into_the_input(name):
    for words, answers in problems(get_language(name), 50):
        assert {word for word, answer in zip(words, answers, strict=True) if answer} <= {"_", "?"}


@pytest.mark.parametrize("name", STATE_TRACKING)
def test_the_end_of_a_long_input_does_not_tell_its_state(name):
    rows = problems(get_language(name, lengths=41), 6000)
    by_ending = {}
    for words, answers in rows:
        assert not any(answers[:-1])
        by_ending.setdefault(tuple(words[-4:]), Counter())[answers[-1]] += 1
    best = sum(max(counts.values()) for counts in by_ending.values()) / len(rows)
    assert best < get_language(name, lengths=41).chance_level + 0.04


@pytest.mark.parametrize(("length", "pairs"), [(64, 4), (128, 8), (256, 16)])
def test_mqar_has_the_published_layout(length, pairs):
    for row in get_language("mqar", lengths=length).rows("train", 0, 50):
        ids = np.array(row["input_ids"]) - FIRST_WORD_ID
        keys, values, rest = ids[: 2 * pairs : 2], ids[1 : 2 * pairs : 2], ids[2 * pairs :]
        assert len(ids) == length
        assert len(set(keys)) == len(set(values)) == pairs
        assert 0 < keys.min() <= keys.max() < 4096 <= values.min() <= values.max() < 8192
        assert sorted(rest[rest > 0]) == sorted(keys)
        assert not rest[1::2].any()


def test_mqar_draws_keys_uniformly_and_slots_by_the_power_law():
    task = get_language("mqar", vocab_size=10, lengths=12, num_kv_pairs=2)
    rows = [words for words, _ in problems(task, 12_000)]
    key_orders = list(permutations(["k0", "k1", "k2", "k3"], 2))
    assert_follows(Counter((row[0], row[2]) for row in rows), dict.fromkeys(key_orders, 1 / 12))

    weights = np.arange(1, 5) ** -0.99
    weights /= weights.sum()
    in_turn = {
        (first, second): weights[first] * weights[second] / (1 - weights[first])
        for first, second in permutations(range(4), 2)
    }
    slots = Counter((row[4::2].index(row[0]), row[4::2].index(row[2])) for row in rows)
    assert_follows(slots, in_turn)


def test_noisy_recall_has_the_published_noise_and_asks_for_any_key_last():
    rows = [words for words, _ in problems(get_language("noisy_recall"), 500)]
    kinds = Counter(row[at][0] + row[at + 1][0] for row in rows for at in range(0, 126, 2))
    noise = 0.2 * 62 / 63  # one of the 63 pairs is never noise
    assert_follows(kinds, {"nn": noise, "kv": 1 - noise})
    assert len({word for row in rows for word in row}) == 32

    short = problems(get_language("noisy_recall", lengths=8, frac_noise=0), 6000)
    two_keys = [words for words, _ in short if words[0] == words[2] != words[4]]
    assert_follows(Counter(row[6] == row[0] for row in two_keys), {True: 0.5, False: 0.5})


def test_each_blank_of_selective_copying_chooses_the_word_that_it_precedes():
    task = get_language("selective_copying", lengths=7, num_tokens_to_copy=2)
    shapes = Counter(
        "".join("w" if word.isdigit() else word for word in words)
        for words, _ in problems(task, 2000)
    )
    assert_follows(shapes, {"__ww#__": 0.25, "_w_w#__": 0.5, "w__w#__": 0.25})


@pytest.mark.parametrize(
    ("name", "options", "alphabets"),
    [
        ("parity_check", {}, [["0", "1"]] * 6),
        ("cycle_navigation", {"cycle_length": 4}, [["-1", "+0", "+1"]] * 6),
        ("modular_arithmetic", {"modulus": 4}, ["0123", "+-*"] * 3),
    ],
)
def test_the_chance_level_is_the_commonest_answers_share_of_all_inputs(name, options, alphabets):
    weights = {1: 1, 4: 2, 5: 3}
    shares = Counter()
    for length, weight in weights.items():
        symbols = 3 if (name, length) == ("modular_arithmetic", 4) else length
        inputs = list(product(*alphabets[:symbols]))
        for words in inputs:
            shares[SOLVERS[name]([*words, "="], **options)] += weight / 6 / len(inputs)
    task = get_language(name, lengths=weights, **options)
    assert task.chance_level == pytest.approx(max(shares.values()))


@pytest.mark.parametrize("name", SEQUENCE_TASKS)
def test_always_giving_the_commonest_answer_scores_the_chance_level(name):
    task = get_language(name, vocab_size=24, lengths="33-40")
    labels = task.sentences("test", 0, 20_000).labels
    counts = np.bincount(labels[labels != IGNORE])
    assert counts.max() / counts.sum() == pytest.approx(task.chance_level, abs=0.008)


def test_a_language_that_is_no_task_has_no_chance_level():
    assert get_language("dyck").chance_level is None
    assert get_language("mqar+parity_check").chance_level is None


@pytest.mark.parametrize("name", SEQUENCE_TASKS)
def test_pretraining_gets_the_published_task_and_only_its_answers(name):
    settings = PretrainConfig.preview(source=name, preset="tiny", validation_sentences=1)
    task = get_language(name)
    assert language_for(settings).identity() == task.identity()
    assert get_language(name, lengths=500).words == task.words

    batch = PretrainingData(open_source(settings), settings).batch(0)
    for labels, row in zip(batch["labels"].tolist(), task.rows("train", 0, 64), strict=True):
        after_the_row = len(labels) - len(row["labels"]) - 1
        assert labels == [IGNORE, *row["labels"], *[IGNORE] * after_the_row]


def test_options_reach_the_rows_and_the_identity():
    from_flag = get_language("mqar", language_options=["num_kv_pairs=8"])
    assert from_flag.identity() == get_language("mqar", num_kv_pairs=8).identity()
    assert from_flag.identity() != get_language("mqar").identity()
    assert sum(map(bool, problems(from_flag, 1)[0][1])) == 8


def test_each_part_of_a_mixture_keeps_its_own_defaults():
    mixture = get_language("mqar+cycle_navigation", cycle_length=7)
    assert [part.longest for part in mixture.parts] == [64, 42]
    answers = {answers[-1] for words, answers in problems(mixture, 300) if words[-1] == "?"}
    assert answers == set("0123456")
    check_contract("mqar+cycle_navigation", pack_length=100)


class Tasks(Curriculum):
    stages = (Stage("parity_check", 1, 40), Stage("selective_copying", 1, 40))


def test_a_curriculum_gives_a_task_rows_of_the_stages_length():
    rows = problems(get_language(Tasks, vocab_size=16), 10)
    assert [(len(words), words[-1]) for words, _ in rows] == [(40, "?")] * 5 + [(40, "_")] * 5


def test_sample_prints_the_answers(capsys):
    assert main(["sample", "modular_arithmetic", "--language_options", "modulus=7"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert len(lines) == 5
    for text, answer in lines:
        assert SOLVERS["modular_arithmetic"](text.split()[:-1], 7) == answer


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("mqar", {"num_kv_pairs": 17}, "num_kv_pairs=17"),
        ("mqar", {"num_kv_pairs": -1}, "num_kv_pairs"),
        ("mqar", {"num_kv_pairs": 2.5}, "num_kv_pairs"),
        ("mqar", {"num_pairs": 2}, "num_kv_pairs"),
        ("mqar", {"vocab_size": 9}, "vocab_size"),
        ("mqar", {"lengths": "3-64"}, "lengths"),
        ("mqar", {"max_depth": 2}, "max_depth"),
        ("mqar", {"perturb": "shuffle"}, "perturb"),
        ("noisy_recall", {"vocab_size": 19}, "vocab_size"),
        ("noisy_recall", {"frac_noise": 1.5}, "frac_noise"),
        ("noisy_recall", {"noise_vocab_size": 0}, "noise_vocab_size"),
        ("noisy_recall", {"lengths": 3}, "lengths"),
        ("selective_copying", {"lengths": 32}, "num_tokens_to_copy=16"),
        ("selective_copying", {"vocab_size": 3}, "vocab_size"),
        ("selective_copying", {"pack_length": 128}, "pack_length"),
        ("parity_check", {"modulus": 3}, "modulus"),
        ("cycle_navigation", {"cycle_length": 1}, "cycle_length"),
        ("modular_arithmetic", {"modulus": 101}, "modulus"),
    ],
)
def test_impossible_settings_are_refused(name, settings, named):
    with pytest.raises(TiltError, match=named):
        get_language(name, **settings)

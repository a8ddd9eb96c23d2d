import re
from collections import Counter
from functools import cache

import pytest

from tests.oracles.nilm import SOLVERS
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS

HARD = [name for name in NILM_TASKS if name.endswith("_hard")]
# The symbols and the shortest and longest inputs that the paper describes.
SHAPES = {
    "odd": (r"\d{1,5}", 1, 1),
    "even": (r"\d{1,5}", 1, 1),
    "odd_even": (r"\d{1,5}|odd|even", 2, 2),
    "decimal_operation": (r"[1-9]\d{0,3}|10000|[-/]", 3, 3),
    "mean": (r"-?(\d|1[0-5])", 2, 9),
    "median": (r"-?(\d|1[0-5])", 5, 19),
    "mode": (r"\d", 3, 20),
    "regex_012": ("[012]", 1, 20),
    "regex_abcde": ("[a-e]", 5, 30),
    "palindrome": ("[a-zA-Z]", 1, 15),
    "anagram": ("[-a-zA-Z]", 5, 31),
    "isogram": ("[a-zA-Z]", 1, 52),
    "tautonym": ("[-a-zA-Z]", 3, 21),
    "length": ("[a-z]", 1, 10),
    "unique_count": ("[a-j]", 10, 30),
    "parity": ("[01]", 1, 20),
    "vowels": ("[a-z]", 3, 10),
    "max_frequent": ("[a-j]", 5, 30),
}
HARD_LENGTHS = {
    "regex_012": (6, 20, 21, 40),
    "regex_abcde": (10, 30, 31, 60),
    "palindrome": (4, 15, 16, 30),
    "tautonym": (7, 21, 23, 41),
    "anagram": (9, 31, 33, 61),
    "isogram": (4, 40, 41, 52),
    "parity": (8, 20, 22, 40),
    "vowels": (5, 10, 11, 20),
}


@cache
def splits_of(name):
    examples = NilmExamples(name)
    return {split: examples.rows(split, 0, size) for split, size in examples.sizes.items()}


def lengths(rows):
    return [len(row["input"].split()) for row in rows]


def test_there_are_nineteen_tasks_and_eight_twins():
    assert set(NILM_TASKS) == {*SOLVERS, *(f"{name}_hard" for name in HARD_LENGTHS)}
    assert len(NILM_TASKS) == 27


@pytest.mark.parametrize("name", NILM_TASKS)
def test_labels_are_right_and_balanced_and_splits_share_nothing(name):
    splits, solve = splits_of(name), SOLVERS[name.removesuffix("_hard")]
    assert [len(splits[split]) for split in ("train", "validation", "test")] == [
        10_000,
        1000,
        2000 if "regex" in name else 1000,
    ]
    inputs = [{row["input"] for row in rows} for rows in splits.values()]
    assert sum(map(len, inputs)) == len(set().union(*inputs))
    for rows in splits.values():
        assert [solve(row["text"]) for row in rows] == [row["label"] for row in rows]
        for prefix in (rows[:20], rows):
            counts = Counter(row["label"] for row in prefix)
            assert set(counts.values()) == {len(prefix) // len(NILM_TASKS[name].classes)}


@pytest.mark.parametrize("name", NILM_TASKS)
def test_an_input_repeats_only_where_its_class_has_run_out(name):
    rows = [row for part in splits_of(name).values() for row in part]
    repeated = Counter(
        label for (_, label), n in Counter((r["input"], r["label"]) for r in rows).items() if n > 1
    )
    assert set(repeated) == {"length": {0, 1}, "unique_count": {0}}.get(name, set())
    for label, every in {"length": {0: 26, 1: 26**2}, "unique_count": {0: 210}}.get(
        name, {}
    ).items():
        assert len({row["input"] for row in rows if row["label"] == label}) >= 0.99 * every


@pytest.mark.parametrize("name", SHAPES)
def test_inputs_have_the_papers_symbols_and_lengths(name):
    pattern, shortest, longest = SHAPES[name]
    rows = splits_of(name)["train"]
    assert (min(lengths(rows)), max(lengths(rows))) == (shortest, longest)
    assert all(re.fullmatch(pattern, symbol) for row in rows for symbol in row["input"].split(" "))


def test_no_test_number_or_sum_is_in_training_under_another_spelling():
    for name in ("odd_even", "decimal_word_operation"):
        problem = NILM_TASKS[name].problem
        train, test = (
            {problem(row["input"].split()) for row in splits_of(name)[s]} for s in ("train", "test")
        )
        assert not train & test
    assert all(
        re.search("[a-z]", row["input"]) for row in splits_of("decimal_word_operation")["test"]
    )


@pytest.mark.parametrize("name", HARD)
def test_both_classes_of_a_hard_task_have_the_same_lengths(name):
    splits = splits_of(name)
    for rows in splits.values():
        no, yes = (
            Counter(lengths(row for row in rows if row["label"] == label)) for label in (0, 1)
        )
        assert no == yes
    spans = [f(lengths(splits[split])) for split in ("train", "test_long") for f in (min, max)]
    assert tuple(spans) == HARD_LENGTHS[name.removesuffix("_hard")]


@pytest.mark.parametrize("name", HARD)
def test_a_hard_negative_is_one_swap_or_one_symbol_from_a_positive(name):
    task = NILM_TASKS[name]

    def neighbours(symbols):
        alphabet = "-" if "swap" in task.fault else "012abcdefghijklmnopqrstuvwxyz"
        for at, symbol in enumerate(symbols):
            for new in {*symbols, *alphabet, *alphabet.upper()} - {"-"} if symbol != "-" else ():
                if "swap" not in task.fault:
                    yield [*symbols[:at], new, *symbols[at + 1 :]]
            for other in range(at) if "swap" in task.fault else ():
                swapped = list(symbols)
                swapped[at], swapped[other] = symbols[other], symbol
                yield swapped

    for row in splits_of(name)["test"][:60]:
        assert row["label"] or any(map(task.solve, neighbours(row["input"].split())))


def test_rows_do_not_depend_on_what_was_asked_before_and_seeds_differ():
    assert NilmExamples("parity_hard").rows("test", 5, 9) == splits_of("parity_hard")["test"][5:9]
    assert NilmExamples("length").rows("train", 0, 33) == splits_of("length")["train"][:33]
    assert NilmExamples("mean", 1).rows("test", 0, 9) != splits_of("mean")["test"][:9]

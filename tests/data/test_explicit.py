"""These tests check that explicit flags decide what is read, and that content is checked."""

import csv
import json
import random
import re
import shlex
from unicodedata import normalize

import pytest

from tests.data.layouts import write_rows
from tests.data.test_advice import (
    ALL,
    COLA,
    CSV,
    SIZES,
    TEXTS,
    assert_holds,
    good_and_bad,
    read,
    splits,
    table,
    written,
)
from tests.data.test_prose import paragraphs
from tests.data.test_splits import loaded, source_of
from tests.helpers import MICRO, MICRO_PRETRAIN, MICRO_SHAPE, interrupted_after
from tests.text_tools import write_documents
from tilt_hf import TiltError, evaluate_run, pretrain, transfer
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.tables import table_rows
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.labelled import LabelledText, input_digest
from tilt_hf.data.overlap import HeldOutText, as_passages, fingerprints
from tilt_hf.data.text.segmenting import Segmenter
from tilt_hf.errors import collecting_notes
from tilt_hf.reading import normalize_text
from tilt_hf.storage import value_digest

PACKED = {"tokenizer": "bpe", "vocab_size": 270}


@pytest.mark.parametrize(
    ("line", "header", "settings"),
    [
        (COLA, "", {"column_names": "source,label,mark,text"}),
        (COLA, "", {"column_names": ["a", "b", "c", "d"], "text_column": "d", "label_column": 1}),
        (COLA, "", {"text_column": 3, "label_column": "1"}),
        ("{label}~{text}", "label~text\n", {"delimiter": "~"}),
        ("{label}\t{text}", "y\tx\n", {"column_names": "label,text", "skiprows": 1}),
        ("{label}\t{text}", "label\ttext\n", {"column_names": "label,text", "delimiter": r"\t"}),
        ('["{text}", {label}]', "", {"column_names": "text,label"}),
    ],
)
def test_columns_by_name_or_by_number_lose_no_row(line, header, settings, tmp_path):
    files = splits(line, header, suffix="jsonl" if line[0] == "[" else "tsv")
    assert_holds(read(written(tmp_path, files), "classify", **settings)[0], ALL)


def test_named_files_are_all_that_is_read_and_are_found_again_from_elsewhere(tmp_path, monkeypatch):
    names = ("private/test", "private/b", "private/train")  # whose words must not count
    monkeypatch.chdir(written(tmp_path, splits("{text}", names=names, suffix="txt")))
    files = {f"{split}_file": f"{name}.txt" for split, name in zip(SIZES, names, strict=True)}
    assert read(None, "lm", **files)[0] == TEXTS
    assert read("private", "lm", **files)[0] == TEXTS
    assert (
        read("private", "lm", train_file="t*.txt", test_file="b.txt")[0]["test"]
        == TEXTS["validation"]
    )
    runs = (
        transfer("scratch", tmp_path / "lm", **files, **MICRO | MICRO_SHAPE | {"max_steps": 1}),
        pretrain(None, tmp_path / "source", **files, **MICRO_PRETRAIN | {"max_steps": 1}),
    )
    monkeypatch.chdir(tmp_path / "lm")
    for run in runs:
        assert evaluate_run(run) == run.metrics
        assert "--train_file ./test.txt" in shlex.join(run.results["command"])
        assert str(tmp_path) not in json.dumps(run.results)
    assert (
        evaluate_run(runs[0], test_file=tmp_path / "private/b.txt")["test_text_sha256"]
        == (runs[0].metrics["validation_text_sha256"])
    )


def test_a_subfolder_of_other_divisions_is_named_as_left_out(tmp_path):
    files = splits("{text}", names=("tasks_train_simple", "tasks_test_simple"), suffix="txt")
    files |= {f"sizes/{name[:-4]}_p{n}.txt": "a\n" for name in files for n in (1, 2)}
    examples, notes = read(written(tmp_path, files), "lm")
    assert_holds(examples, {"train": TEXTS["train"], "test": TEXTS["validation"]})
    assert re.search(r"\bsizes\b(?!/)", notes[0])


@pytest.mark.parametrize(
    ("between", "settings"),
    [
        ("\n<|endoftext|>\n", {}),
        ("<|endoftext|>\r\n", {}),
        ("\n\n=====\n", {"document_separator": "====="}),
        ("\n\n\n", {"document_separator": r"\n\n\n"}),
    ],
)
def test_separated_documents_are_those_of_a_table(between, settings, tmp_path):
    stories = [paragraph.replace(". ", ".\n", 2) for paragraph in paragraphs()]
    text = written(tmp_path, {"a.txt": between.join([*stories, ""])})
    rows = write_documents(tmp_path / "a.jsonl", stories)
    from_text = loaded(text, **PACKED, **settings)
    from_rows = loaded(rows, **PACKED)
    assert from_text.identity["sha256"] == from_rows.identity["sha256"]
    assert source_of(text, **settings).identity["sha256"] == source_of(rows).identity["sha256"]


def test_a_run_that_read_the_marks_as_text_resumes_and_is_rescored_so(tmp_path):
    data = written(tmp_path, {"a.txt": "\n<|endoftext|>\n".join(paragraphs())})
    settings = MICRO | MICRO_SHAPE | PACKED | {"data": data, "max_steps": 4, "save_steps": 2}
    whole = transfer("scratch", tmp_path / "whole", document_separator="none", **settings)
    with interrupted_after(2):
        transfer("scratch", tmp_path / "broken", document_separator="none", **settings)
    resumed = transfer("scratch", tmp_path / "broken", **settings)
    assert resumed.metrics == evaluate_run(resumed) == whole.metrics
    assert loaded(data, **PACKED).identity["sha256"] != whole.results["data"]["sha256"]


@pytest.mark.parametrize("settings", [{}, PACKED, PACKED | {"num_examples": 5}])
def test_the_note_gives_the_bytes_that_are_scored(settings, tmp_path):
    lines = (f"The cat {n} sleeps .\nYes .\n" for n in range(100))
    with collecting_notes() as notes:
        task = loaded(written(tmp_path, {"a.txt": "".join(lines)}), **settings)
    assert re.findall(r"(\d+) bytes", notes[0])[-1] == str(task.measures["test"].bytes)


@pytest.mark.parametrize("task", ["lm", "packed_lm", "classify", "pairs"])
def test_a_cached_hub_dataset_works_offline(task, hub, tmp_path):
    rows = [
        {"text": good, "label": "ab"[len(good) % 2], "good": good, "bad": bad}
        for good, bad in good_and_bad("train")
    ]
    content = write_rows(tmp_path / "a.jsonl", rows).read_bytes()
    hub.put("dataset", "ada/cached", {"train.jsonl": content})
    online = read("ada/cached", task)[0]
    hub.repos.clear()
    hub.faults["info"] = ["drop"] * 9
    assert read("ada/cached", task)[0] == online


def test_a_folder_of_flare(tmp_path):
    parts = {".": "train", "datasets/validation-short": "validation", "datasets/test": "test"}
    parts |= {"datasets/validation-long": "train", "datasets/test-short-held-out": "validation"}
    files = {}
    expected = {}
    for folder, split in parts.items():
        strings = [" ".join(f"{n:b}"[1:]) for n in range(1, SIZES[split] + 1)]  # the first is empty
        expected[split] = [LabelledText(text, str(text.count("1") % 2)) for text in strings]
        files[f"{folder}/main.tok"] = "".join(f"{row.text}\n" for row in expected[split])
        files[f"{folder}/labels.txt"] = "".join(f"{row.label}\n" for row in expected[split])
        files[f"{folder}/next-symbols.jsonl"] = '[{"s": "0 1", "e": false}]\n'
    data = written(tmp_path / "parity", files)
    examples, notes = read(data, "classify")
    assert examples == expected
    assert "datasets/validation-long" in notes[0].partition("Left out")[2]
    longer = read(data, "classify", validation_file="datasets/validation-long")[0]
    assert len(longer["validation"]) == len(expected["train"])
    task = loaded(data, task="classify")
    assert task.tokenizer.batch_decode(task.examples("test", 2)) == ["<s> </s>", "<s> 0 </s>"]
    (data / "labels.txt").write_text(files["./labels.txt"][2:])
    with pytest.raises(TiltError, match="main.tok, line 60"):
        read(data, "classify")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["0", "1", "2"] * 13 + ["-1"], "0 1 2"),
        (["yes", "no", "-1"] * 13, "no yes"),
        (["-1", "1"] * 20, "-1 1"),
        (["-2", "-1", "0", "1", "2"] * 8, "-1 -2 0 1 2"),
    ],
)
def test_minus_one_is_no_label_unless_it_can_only_be_a_class(labels, classes, tmp_path):
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]
    examples = read(write_rows(tmp_path / "a.csv", rows), "prompt")[0]
    assert [row.label for row in examples["test"]] == [
        label for label in labels if label in classes.split()
    ]


@pytest.mark.parametrize(
    ("usual", "slip", "shown"),
    [
        ("café", "cafe\u0301", r"'cafe\u0301'"),
        ("very good", "very\xa0good", r"'very\xa0good'"),
        ("good", "good\u200b", r"'good\u200b'"),
        ("good", "good.", "'good.'"),
        ("very_good", "very good", "'very good'"),
    ],
)
def test_two_spellings_are_refused_with_the_difference_made_visible(usual, slip, shown, tmp_path):
    names = [usual, "other"] * 20 + [slip] * 2
    pairs = zip(good_and_bad("train"), names, strict=False)
    rows = [
        {"text": good, "good": good, "bad": bad, "label": name, "paradigm": name}
        for (good, bad), name in pairs
    ]
    path = write_rows(tmp_path / "a.csv", rows)
    with pytest.raises(TiltError, match=re.escape(shown)):
        read(path, "classify")
    if "\xa0" in slip or "\u0301" in slip:  # which are one paradigm
        assert "2 paradigms" in read(path, "pairs")[1][0]
    else:
        with pytest.raises(TiltError, match=re.escape(shown)):
            read(path, "pairs")


def test_labels_that_differ_in_a_mark_that_matters_are_classes(tmp_path):
    labels = ["A", "A+", "A-", "C#", "C", "1-2", "12", "+", "-", ".", "1.5", "15"]
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate(labels * 6)]
    assert len(read(write_rows(tmp_path / "a.csv", rows), "prompt")[0]["test"]) == len(rows)


@pytest.mark.parametrize("other", ["{n}", "Quite another row, number {n}", "{text}"])
def test_two_sides_that_are_not_alike_are_refused_under_any_names(other, tmp_path):
    path = written(tmp_path, {"a.tsv": table("test", "{text}\t" + other, "good\tbad\n")})
    for settings in ({}, {"good_column": "good", "bad_column": "bad"}):
        with pytest.raises(TiltError, match=r"(?s)a\.tsv.*The cat, they say"):
            read(path, "pairs", **settings)


def test_sides_that_are_a_row_apart_are_refused(tmp_path):
    texts = [f"The {a} {b} sleeps." for a in ("big", "elderly") for b in ("cat", "mongoose", "ox")]
    rows = [{"good": good, "bad": bad[:-2]} for good, bad in zip(texts, texts[1:], strict=False)]  # noqa: RUF007
    with pytest.raises(TiltError, match=r"(?s)a\.csv.*The big cat sleeps"):
        read(write_rows(tmp_path / "a.csv", rows), "pairs")


RAW = [
    f'"Well," said Dr. Brown (the {n}th), "we didn\'t pay $1,00{n} & left." It was well-known.'
    for n in range(9)
]
TOKENIZATIONS = {
    "moses": lambda text: "\n".join(Segmenter("moses")([text])[0]),
    "escaped": lambda text: (
        TOKENIZATIONS["moses"](text).lower().replace("&", "&amp;").replace('"', "&quot;")
    ),
    "treebank": lambda text: (
        TOKENIZATIONS["moses"](text)
        .replace("(", "-LRB-")
        .replace(")", "-RRB-")
        .replace("n 't", " n't")
    ),
    "wikitext": lambda text: (
        TOKENIZATIONS["moses"](text).replace("-", " @-@ ").replace("1,0", "1 @,@ 0")
    ),
}


@pytest.mark.parametrize("name", TOKENIZATIONS)
def test_overlap_finds_a_copy_that_was_tokenized_differently(name):
    copies = list(map(TOKENIZATIONS[name], RAW))
    for trained, scored in ((RAW, copies), (copies, RAW)):
        assert (
            HeldOutText.of(as_passages(scored)).share_in(fingerprints(as_passages(trained))) > 0.9
        )


@pytest.mark.parametrize(
    ("trained", "scored"),
    [
        ("A a " * 20, "A A a a " * 10),
        ("( ( ) ) " * 10, "( ) " * 20),
        ("What is the largest of 1 23 and 4?", "What is the largest of 12 3 and 4?"),
        ("Please compute the value of 12 + 3.", "Please compute the value of 12 - 3."),
    ],
)
def test_strings_that_differ_only_in_what_prose_may_lose_are_no_copies(trained, scored):
    seen = fingerprints(as_passages([trained]))
    assert HeldOutText.of(as_passages([scored]), whole=True).share_in(seen) == 0


def test_a_repeat_reads_and_tokenizes_nothing(tmp_path, monkeypatch):
    data = written(tmp_path, {"a.csv": CSV})
    tasks = ({"task": "classify"}, PACKED)
    first = [loaded(data, **settings) for settings in tasks]
    for name in ("files.tables.separated_rows", "overlap._fingerprint", "text.subwords.plain_ids"):
        monkeypatch.setattr(f"tilt_hf.data.{name}", None)
    monkeypatch.setattr("tilt_hf.tasks.labelled_texts.encode_texts", None)
    for task, settings in zip(first, tasks, strict=True):
        again = loaded(data, **settings)
        assert (again.identity, again.seen_rates) == (task.identity, task.seen_rates)
        assert again.examples("test", 9) == task.examples("test", 9)


def test_the_quick_ways_to_hash_agree_with_the_plain_ones():
    generator = random.Random(0)
    characters = 'ab  \t\n\xa0\u2003\x1fe\u0301"猫'
    texts = ["".join(generator.choices(characters, k=n % 9)) for n in range(3000)]
    assert [*map(normalize_text, texts)] == [normalize("NFC", " ".join(t.split())) for t in texts]
    splits = {"train": [text * 40 for text in texts], "test": texts[:3], "validation": []}
    rows = {split: [LabelledText(text, "0") for text in splits[split]] for split in splits}
    assert input_digest(rows) == value_digest(splits)


@pytest.mark.parametrize("seed", range(20))
def test_a_tsv_is_read_as_the_csv_module_wrote_it(seed, tmp_path):
    generator = random.Random(seed)
    parts = ["a", "b c", '"', "\n", "\n\n", '"d"']
    header = generator.sample(["text", "label", "id"], 3)
    texts = [f"x{''.join(generator.choices(parts, k=4))}y" for _ in range(30)]
    with (path := tmp_path / "a.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, delimiter="\t")
        writer.writeheader()
        writer.writerows({"text": text, "label": 1, "id": 2} for text in texts)
    assert [cells[0] for _, cells in table_rows(path, ["text", "label"])] == texts


def test_a_header_may_have_a_row_of_headings_above_it(tmp_path):
    (path := tmp_path / "a.tsv").write_text("Input\tAnswer\ntext\tlabel\nthe cat\t1\n")
    assert [cells for _, cells in table_rows(path, ["text", "label"])] == [["the cat", "1"]]


@pytest.mark.parametrize(
    ("second", "last", "named"), [("b", "Total,b,105.0\n", "105"), ("", "", "'other'")]
)
def test_a_total_or_an_empty_column_is_no_data(second, last, named, tmp_path):
    rows = "".join(f"text {n},{second},{n / 2}\n" for n in range(21))
    (path := tmp_path / "a.csv").write_text(f"text,other,label\n{rows}{last}")
    with pytest.raises(TiltError, match=named):
        read(path, "regress", text_pair_column="other")


def test_texts_and_labels_in_two_files_are_one_table(tmp_path):
    names = ("train", "val", "test")
    files = {f"{n}_text.txt": table(s, "{text}") for n, s in zip(names, SIZES, strict=True)}
    files |= {f"{n}_labels.txt": table(s, "{label}") for n, s in zip(names, SIZES, strict=True)}
    data = written(tmp_path, files | {"mapping.txt": "0\tno\n1\tyes\n"})
    examples, notes = read(data, "classify")
    assert_holds(examples, ALL)
    assert not any("_labels.txt" in note for note in notes)  # as a file that was left out


def test_a_link_to_another_file_of_the_corpus_is_not_read_again(tmp_path):
    (tmp_path / "jokes").write_text(table("train", "{text}").replace("cat", "_\bcat", 1))
    (tmp_path / "jokes.u8").symlink_to("jokes")
    examples, notes = read(tmp_path, "lm")
    assert sum(map(len, examples.values())) == SIZES["train"]
    assert not any("--encoding" in note for note in notes)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt"])
@pytest.mark.parametrize("delimiter", ["\t", ";", "|"])
def test_the_commas_of_sentences_are_no_delimiter(delimiter, suffix, tmp_path):
    path = written(tmp_path, {f"a.{suffix}": table("train", f"{{text}}{delimiter}{{label}}")})
    assert_holds(read(path, "classify", text_column=0, label_column=1)[0], {"train": ALL["train"]})


def test_a_short_row_is_refused_where_the_others_have_every_named_column(tmp_path):
    path = written(tmp_path, {"a.tsv": table("train", "{label}\t{text}\t{n}") + "1\t60\n"})
    with pytest.raises(TiltError, match="a.tsv, line 61"):
        read(path, "classify", column_names="label,text,id")


def test_the_start_of_the_source_code_has_every_programming_language(hub):
    languages = ["go", "java", "javascript", "php", "python", "ruby"]
    configs = [{"config_name": name, "data_files": f"{name}.jsonl"} for name in languages]
    files = {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()}
    for name in languages:
        rows = (json.dumps({"whole_func_string": f"{name} {n}"}) + "\n" for n in range(20))
        files[f"{name}.jsonl"] = "".join(rows).encode()
    hub.put("dataset", "code-search-net/code_search_net", files)
    reader = TextReader.find("code", ReadOptions())
    texts = [passage.text for _, passage in reader.read(reader.source.parts["all"])]
    assert texts == [f"{name} {n}" for n in range(20) for name in languages]

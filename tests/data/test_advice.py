"""Each error about data ends in flags. These tests follow them, and check the rows read."""

import json
import re
import shlex

import pytest
from datasets import Dataset, DatasetDict

from tests.data.layouts import write_rows
from tilt_hf import TiltError, TransferConfig, read_conllu
from tilt_hf.cli.arguments import Parser, add_settings, given_settings
from tilt_hf.data.labelled import LabelledText
from tilt_hf.data.load import load_target
from tilt_hf.data.store import Store
from tilt_hf.errors import collecting_notes

NOUNS = "cat dog owl fox hen elk bee ant cow pig".split()  # noqa: SIM905
SIZES = {"train": 60, "validation": 8, "test": 9}


def sentences(split):
    return [f"The {NOUNS[n % 10]}, they say, sleeps in {split} {n}." for n in range(SIZES[split])]


def table(split, line, header=""):
    rows = enumerate(sentences(split))
    wrong = lambda text: text.replace("sleeps", "sleep")  # noqa: E731
    return header + "".join(
        line.format(n=n, text=text, bad=wrong(text), label=n % 2, star="*" * (n % 2)) + "\n"
        for n, text in rows
    )


def labelled(split, names="01", pair=False):
    rows = enumerate(sentences(split))
    return [
        LabelledText(t, names[n % 2], pair=f"It is number {n} of them." * pair) for n, t in rows
    ]


def good_and_bad(split="test"):
    return [(text, text.replace("sleeps", "sleep")) for text in sentences(split)]


def splits(line, header="", names=("train", "dev", "test"), suffix="tsv"):
    return {f"{n}.{suffix}": table(s, line, header) for n, s in zip(names, SIZES, strict=False)}


def read(data, task, **settings):
    """Return the examples of each split, and the notes that reading them added."""
    config = TransferConfig.preview(task=task, data=data, **settings)
    with collecting_notes() as notes:
        loaded = load_target(config)
    if isinstance(loaded, Store):
        return {s: [row.text.strip() for row in rows] for s, rows in loaded.rows.items()}, notes
    examples = loaded.examples | loaded.unlabelled
    plain = (lambda row: row[1:]) if task == "pairs" else (lambda row: row)
    return {split: list(map(plain, rows)) for split, rows in examples.items()}, notes


def advice(error):
    """Return the settings that the last line of an error gives as flags."""
    parser = Parser()
    add_settings(parser, TransferConfig)
    return given_settings(parser.parse_args(shlex.split(str(error).splitlines()[-1])))


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return folder if len(files) > 1 else folder / next(iter(files))


def assert_holds(examples, expected):
    """Check that given held-out splits are intact, and that any others came from training rows."""
    rest = [row for split in examples.keys() - expected.keys() for row in examples[split]]
    for split, rows in expected.items():
        if split == "train":
            assert sorted(examples[split] + rest) == sorted(rows)
        else:
            assert examples[split] == rows


ALL = {split: labelled(split) for split in SIZES}
TEXTS = {split: sentences(split) for split in SIZES}
UNLABELLED = [LabelledText(text, "") for text in sentences("test")]
COLA = "gj04\t{label}\t{star}\t{text}"
ONE = {"train": labelled("train")}
CSV = table("train", '"{text}",{label}', "text,label\n")
IN_TURN = '{n},agreement,"{text}",1\n{n},agreement,"{bad}",0'
# The files, the task, the settings that are refused, and what following the advice must give.
CASES = {
    "no header": (splits(COLA), "classify", {}, ALL),
    "no header, and a test file that has one but no labels": (
        splits(COLA) | {"test.tsv": table("test", "{n}\t{text}", "index\tsentence\n")},
        "classify",
        {},
        ALL | {"test": UNLABELLED},
    ),
    "no header, under a title": (
        {"a.tsv": "Exported today\n\n" + table("train", COLA)},
        "classify",
        {"text_column": 3, "label_column": 1},
        ONE,
    ),
    "no header, under a padded title": (
        {"a.tsv": "Exported today\t\t\t\n\t\t\t\nBy hand\t\t\t\n" + table("train", COLA)},
        "classify",
        {"text_column": 3, "label_column": 1},
        ONE,
    ),
    "no header, under a padded title, and no columns named": (
        {"a.csv": "Exported today,\n" + table("train", '"{text}",{label}')},
        "classify",
        {},
        ONE,
    ),
    "no header, and two texts": (
        splits('"{label}","{text}","It is number {n} of them."', suffix="csv"),
        "classify",
        {},
        {split: labelled(split, pair=True) for split in SIZES},
    ),
    "other names": (splits("{n}\t{text}\t{label}", "id\tsentence\tgold\n"), "classify", {}, ALL),
    "other names in JSON": (
        {"a.jsonl": table("train", '{{"id": {n}, "body": "{text}", "y": {label}}}')},
        "classify",
        {},
        ONE,
    ),
    "the first row taken for a header": (
        {"a.tsv": table("train", "{text}\t{label}")},
        "classify",
        {"text_column": sentences("train")[0], "label_column": "0"},
        ONE,
    ),
    "numbers for a table with a header": (
        {"a.csv": CSV},
        "classify",
        {"text_column": 0, "label_column": 1},
        ONE,
    ),
    "a table of text with no header": (splits("{text}\t{n}\tin_distribution"), "lm", {}, TEXTS),
    "several training files": (
        splits("{text}\t{label}", "text\tlabel\n") | {"train_100.tsv": "text\tlabel\na\t1\n"},
        "classify",
        {},
        ALL,
    ),
    "two divisions": (
        {
            f"{fold}/{name}": text
            for fold in "ab"
            for name, text in splits("{text}", suffix="txt").items()
        },
        "lm",
        {},
        TEXTS,
    ),
    "a training file with no such name": (
        splits("{text}", names=("corpus", "dev", "test"), suffix="txt"),
        "lm",
        {},
        TEXTS,
    ),
    "no training split": (
        {"dev.txt": table("train", "{text}"), "test.txt": table("test", "{text}")},
        "lm",
        {},
        {"train": TEXTS["train"], "test": TEXTS["test"]},
    ),
    "not prose": (
        {"a.txt": table("train", "w{n} NN B-NP")},
        "lm",
        {},
        {"train": [f"w{n} NN B-NP" for n in range(60)]},
    ),
    "more cells in some rows": (
        splits(COLA) | {"test.tsv": table("test", COLA)[:-1] + "\tits source\tits licence\n"},
        "classify",
        {"text_column": 3, "label_column": 1},
        ALL,
    ),
    "two possible delimiters": (
        {"a.csv": table("train", "{text};{label};2,5")},
        "classify",
        {"text_column": 0, "label_column": 1},
        ONE,
    ),
    "two possible delimiters, and no columns named": (
        {"a.csv": table("train", "{text};{label};2,5")},
        "classify",
        {},
        ONE,
    ),
    "several classes in a label": ({"a.csv": CSV + 'one,"0,1"\ntwo,"0,1"\n'}, "classify", {}, ONE),
    "two versions of the same pairs": (
        {
            "raw/a.tsv": table("test", "{text}\t{bad}", "good\tbad\n") + "It is.\tIt are.\n",
            "sound/b.tsv": table("test", "{text}\t{bad}", "good\tbad\n"),
        },
        "pairs",
        {},
        {"test": good_and_bad()},
    ),
    "a stray label": ({"a.csv": CSV + "odd one,7\n"}, "classify", {}, ONE),
    "a full stop after a label": ({"a.csv": CSV + "odd one,1.\nand two,1.\n"}, "classify", {}, ONE),
    "a frequent -1": (
        {"a.csv": CSV + "".join(f"row {n},-1\n" for n in range(20))},
        "classify",
        {},
        ONE,
    ),
    "pairs in other columns": (
        {"a.tsv": table("test", "{n}\t{bad}\t{text}", "id\twrong_one\tright_one\n")},
        "pairs",
        {},
        {"test": good_and_bad()},
    ),
    "sentences in turn": (
        {"a.csv": table("test", IN_TURN, ",0,1,2\n")},
        "pairs",
        {},
        {"test": good_and_bad()},
    ),
    "a sentence against its mark": (
        {"a.csv": table("test", IN_TURN, "id,kind,sentence,ok\n")},
        "pairs",
        {"good_column": "sentence", "bad_column": "ok"},
        {"test": good_and_bad()},
    ),
    "pairs in no known order": (
        {"a.txt": table("test", "{text}\n{bad}")},
        "pairs",
        {},
        {"test": good_and_bad()},
    ),
    "pairs with no test split": (
        splits("{text}\t{bad}", "good\tbad\n", ("train", "dev")),
        "pairs",
        {},
        {"test": good_and_bad("validation")},
    ),
    "two groupings of pairs": (
        {"a.tsv": table("test", "{text}\t{bad}\tone\tx{label}", "good\tbad\tparadigm\tUID\n")},
        "pairs",
        {},
        {"test": good_and_bad()},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_following_the_advice_reads_the_data_rightly(case, tmp_path):
    files, task, settings, expected = CASES[case]
    data = written(tmp_path, files)
    with pytest.raises(TiltError) as refused:
        read(data, task, **settings)
    if "good_column" in settings:  # which the advice says to leave out
        settings = {}
    assert_holds(read(data, task, **settings | advice(refused.value))[0], expected)


def test_the_advice_for_wrapped_prose_finds_its_sentences(tmp_path):
    paragraphs = (
        f"The owl {n} sleeps in the barn. The fox looks at\n"
        f"the hen {n} for a while, and then it goes\nback to the wood.\n"
        for n in range(30)
    )
    data = written(tmp_path, {"a.txt": "\n".join(paragraphs)})
    with pytest.raises(TiltError) as refused:
        read(data, "lm")
    examples = read(data, "lm", **advice(refused.value))[0]
    everything = [sentence for split in examples.values() for sentence in split]
    assert (
        "The fox looks at the hen 0 for a while , and then it goes back to the wood ." in everything
    )


@pytest.mark.parametrize(("name", "start"), [("a.xml", ""), ("a.txt", '<?xml version="1.0"?>\n')])
@pytest.mark.parametrize("settings", [{}, {"text_column": 1, "label_column": 0}])
def test_xml_is_not_taken_for_a_table(name, start, settings, tmp_path):
    text = start + table("train", '\t<pair label="{label}">\n\t\t<t>{text}</t>\n\t</pair>')
    with pytest.raises(TiltError, match=r"XML.*datasets\.Dataset"):
        read(written(tmp_path, {name: text}), "classify", **settings)


def test_an_empty_column_is_never_suggested_as_the_label(tmp_path):
    with pytest.raises(TiltError, match=r"datasets\.Dataset"):
        read(written(tmp_path, {"a.tsv": table("train", "\t{text}")}), "classify")


def test_a_missing_label_below_a_title_is_not_taken_for_the_title(tmp_path):
    text = "Exported today,\n" + CSV + "an odd one,\n"
    with pytest.raises(TiltError, match=r"line 63: .*--classes"):
        read(written(tmp_path, {"a.csv": text}), "classify")


def test_rows_whose_text_a_stray_tab_may_have_cut_are_counted(tmp_path):
    text = table("train", "{label}\t{text}") + "1\tcut\there\n0\tand\there\n1\tnot here\t\n"
    data = written(tmp_path, {"a.tsv": text})
    for _ in ("from the file", "from the cache"):
        notes = read(data, "classify", column_names="label,text,extra")[1]
        assert any(re.search(r"a\.tsv: .*\b2, .*line 61", note) for note in notes)


def test_the_advice_for_sentences_that_are_not_trees_leaves_only_those_out(tmp_path):
    def conllu(forms, heads):
        word = "{}\t{}\t_\tX\t_\t_\t{}\tdep\t_\t_\n"
        return "".join(
            word.format(1, f, heads[0]) + word.format(2, "b", heads[1]) + "\n" for f in forms
        )

    faulty = conllu(["roots"], (0, 0)) + conllu(["cycle"], (2, 1))
    data = written(tmp_path, {f"{s}.conll": faulty + conllu(TEXTS[s], (2, 0)) for s in SIZES})
    with pytest.raises(TiltError, match="skip_non_trees=True"):
        read(data, "parse")
    with collecting_notes() as notes:
        parts = {s: read_conllu(data / f"{s}.conll", skip_non_trees=True) for s in SIZES}
    assert [note.split()[-1] for note in notes] == ["2."] * 3
    trees = read(DatasetDict(parts), "parse")[0]
    assert_holds({split: [tree.forms[0] for tree in trees[split]] for split in trees}, TEXTS)


def test_the_note_on_a_guessed_encoding_shows_a_word_that_depends_on_it(tmp_path):
    text = table("train", "{text}") + "It is a jalapeño from Mexico.\n"
    (tmp_path / "a.txt").write_text(text, "cp1252")
    assert any("jalapeño" in note for note in read(tmp_path / "a.txt", "lm")[1])


def test_a_turkish_word_is_read_once_its_encoding_is_named(tmp_path):
    text = table("train", "{text}") + "It is a güneş in Turkish.\n"
    (tmp_path / "a.txt").write_text(text, "cp1254")
    with pytest.raises(TiltError, match="--encoding"):
        read(tmp_path / "a.txt", "lm")
    examples = read(tmp_path / "a.txt", "lm", encoding="cp1254")[0]
    assert any("güneş" in sentence for split in examples.values() for sentence in split)


def test_a_refusal_shows_the_first_rows_as_they_were_parsed(tmp_path):
    with pytest.raises(TiltError, match="--text_column") as refused:
        read(written(tmp_path, {"a.tsv": table("train", COLA)}), "classify")
    rows = [[cell.strip() for cell in line.split("|")] for line in str(refused.value).splitlines()]
    assert rows[1] == ["0", "1", "2", "3"]
    assert rows[3] == ["gj04", "1", "*", sentences("train")[1][:32] + "…"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("fit", "held"), {"train": ALL["train"], "test": ALL["validation"]}),
        (
            ("train", "validation_matched", "validation_mismatched"),
            {s: ALL[s] for s in [*SIZES][:2]},
        ),
        (("validation", "test"), {"train": ALL["train"], "test": ALL["validation"]}),
    ],
)
@pytest.mark.parametrize("on_the_hub", [False, True])
def test_the_advice_for_a_datasets_splits(names, expected, on_the_hub, hub, tmp_path):
    rows = {
        name: [{"text": row.text, "label": row.label} for row in ALL[split]]
        for name, split in zip(names, SIZES, strict=False)
    }
    data = DatasetDict({name: Dataset.from_list(part) for name, part in rows.items()})
    if on_the_hub:
        files = [{"split": name, "path": f"{name}.jsonl"} for name in names]
        card = (
            f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n"
        )
        tables = {
            f"{n}.jsonl": write_rows(tmp_path / "a.jsonl", rows[n]).read_bytes() for n in names
        }
        hub.put("dataset", data := "ada/rows", tables | {"README.md": card.encode()})
    with pytest.raises(TiltError) as refused:
        read(data, "classify")
    assert_holds(read(data, "classify", **advice(refused.value))[0], expected)

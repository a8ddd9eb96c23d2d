"""Reading a study file, and the runs that it expands into."""

import re
import shutil
from collections import Counter

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.stock_models import save_stock_model
from tests.study.tools import micro_study, written
from tilt_hf import Study, TiltError
from tilt_hf.study.file.nodes import read_document

START = "preset: tiny\nsources: [zipf, dyck]\ntargets: [probe]\n"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("seed: 3", "line 4: .*'seed'.* seeds"),
        ("pretrain:\n  max_step: 3", "line 5: .*'max_step'.* max_steps"),
        ("transfer: {learning_rate: fast}", "line 4: .*'fast'"),
        ("transfer: {batch_size: 0}", "line 4: .*batch_size"),
        ("transfer: {output_dir: /etc}", "line 4: .*'output_dir'"),
        ("pretrain: {hidden_size: 30, num_attention_heads: 4}", "hidden_size.*num_attention_heads"),
        ("encoders: [transformr]", "line 4: .*'transformr'.* transformer"),
        ("controls: [randm]", "line 4: .*'randm'.* random"),
        ("seeds: [1, 1]", "line 4: .*twice"),
        ("seeds: 2\nseeds: 3", "line 5: .*'seeds'.*twice"),
        ("pretrain:\n\\tdropout: 0".replace("\\t", "\t"), "line 5: .*spaces"),
        ("title: !!python/object/apply:os.system [ls]", "line 4: .*tag"),
        ("format_version: 2", "line 4: .*version 2"),
        ("extends: study.yaml", "line 4: .*extends"),
        ("data: {ptb: x}", "line 4: .*data.*'ptb'"),
        ("presets: {paper: {seedz: 1}}", "line 4: .*'seedz'.* seeds"),
        ("claims:\n  A: {all: {better: zipff, than: dyck}}", "line 5: .*'zipff'.* zipf"),
        ("claims:\n  A: {all: {equivalent: zipf, to: dyck}}", "line 5: equivalent.*margin"),
        ("claims:\n  A: {all: {better: zipf, than: zipf}}", "line 5: .*itself"),
        ("claims:\n  A: {all: {better: zipf, than: dyck, metric: las}}", "line 5: .*probe.*'las'"),
        ("claims:\n  A: {all: {better: zipf, than: dyck, margin: 1}}", "line 5: .*margin.*0.01"),
        ("claims:\n  A: {says: hello}", "line 5: .*all.*most.*any"),
    ],
)
def test_a_fault_is_named_with_its_line_before_anything_is_written(more, message, tmp_path):
    with pytest.raises(TiltError, match=message):
        Study(written(tmp_path, START + more), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_data_that_is_missing_is_found_out_first(tmp_path):
    with pytest.raises(TiltError, match="line 3: .*nowhere.txt"):
        Study(written(tmp_path, "sources: zipf\ntargets:\n  a: nowhere.txt"), tmp_path / "out")


def test_a_folder_that_the_transfer_would_refuse_is_found_out_first(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "text", ignore=shutil.ignore_patterns("train*"))
    with pytest.raises(TiltError, match="no train split"):
        Study(micro_study(tmp_path / "text"), tmp_path / "out")


def test_controls_come_unasked_and_targets_share_an_encoder(corpus, tmp_path):
    targets = {"text": str(corpus), "probe": None}
    study = micro_study(corpus, sources=["zipf", "dyck"], targets=targets, seeds=2, controls=True)
    del study["controls"]
    planned = Study(study, tmp_path)
    assert sum(label.startswith("pretrain") for label in planned.runs().values()) == 2 * 2
    sources = ["zipf", "dyck", "shuffled/zipf", "shuffled/dyck", "random", "random_norm", "scratch"]
    assert Counter(planned.results().source) == dict.fromkeys(sources, 2 * 2)
    assert set(Study(study, tmp_path, controls=False).results().source) == {"zipf", "dyck"}


def test_a_run_is_identified_by_its_settings_and_its_data_alone(corpus, tmp_path):
    def runs(data=corpus, **changes):
        folders = Study(micro_study(data, **changes), tmp_path / "out").runs()
        return {re.sub("/.*-", "/", folder) for folder in folders}  # without the arm's name

    base, copy = runs(), shutil.copytree(corpus, tmp_path / "é moved")
    assert runs(copy) == runs(sources={"renamed": "zipf_nesting_dependency"}) == base
    assert runs(transfer={"batch_size": 8, "logging_steps": 1}) == base
    assert runs(transfer={"batch_size": 8, "mixed_precision": "bf16"}) != base
    assert runs(seeds=2) > base < runs(sources=["zipf", "zipf_nesting_dependency"])
    (encoder,) = base & runs(transfer={"batch_size": 4})
    assert encoder.endswith("/pretrain")
    (copy / "test.txt").write_text("another sentence\n")
    assert base & runs(copy) == {encoder}
    (control,) = base & runs(sources={"zipf_nesting_dependency": {"zipf_exponent": 2}})
    assert control.startswith("random")


def test_a_file_extends_another_and_its_paths_start_from_its_own_folder(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "a/text")
    written(tmp_path / "a", "preset: tiny\nseeds: 1\nsources: [zipf]\ntargets: [text]", "base.yaml")
    file = written(tmp_path, "extends: a/base.yaml\nsources: {dyck: }\ncontrols: no")
    assert list(Study(file, tmp_path / "out").results().source) == ["zipf", "dyck"]
    assert list(Study(file, tmp_path / "out", only=["dyck"]).results().source) == ["dyck"]


def test_ten_thousand_runs_are_planned_and_counted(tmp_path):
    study = {"sources": ["zipf", "dyck", "copy"], "targets": "probe", "seeds": 900}
    assert Study(study, tmp_path).status()["left"] == 900 * (3 + 3 + 3 + 3)


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items()}
    return list(map(plain, node.value)) if isinstance(node.value, list) else node.value


WORDS = st.text(st.characters(exclude_categories=["C", "Zl", "Zp"]), min_size=1, max_size=8)
TREES = st.recursive(
    WORDS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=12
)


@given(tree=st.dictionaries(WORDS, TREES, min_size=1), flow=st.booleans())
def test_any_tree_of_text_is_read_back_as_it_was(tree, flow, tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "tree.yaml"
    path.write_text(yaml.safe_dump(tree, default_flow_style=flow, allow_unicode=True), "utf-8")
    assert plain(read_document(path)) == tree


def test_words_are_not_retyped(tmp_path):
    file = written(tmp_path, "sources: {no: zipf, 007: dyck, 1e3: copy}\ntargets: probe\nseeds: 1")
    assert list(Study(file, tmp_path / "out").results().source[:3]) == ["no", "007", "1e3"]


def test_only_keeps_what_it_does_not_name_as_it_was(tmp_path):
    file = written(
        tmp_path, START + "encoders: [transformer, lstm]\nonly: [lstm, zipf]\ncontrols: no"
    )
    table = Study(file, tmp_path / "out", only="dyck", seeds=1).results()
    assert table[["source", "encoder"]].to_numpy().tolist() == [["dyck", "lstm"]]


def test_what_would_not_be_comparable_is_refused(corpus, tmp_path):
    across = {"better": {"encoder": "lstm"}, "than": {"encoder": "transformer"}, "metric": "tokens"}
    study = micro_study(corpus, encoders=["transformer", "lstm"], claims={"a": {"all": across}})
    with pytest.raises(TiltError, match="tokens.*goal"):
        Study(study, tmp_path / "out")
    bert = {"architecture": save_stock_model("bert", tmp_path / "bert"), "new_tokenizer": True}
    with pytest.raises(TiltError, match="scratch.*median.*controls: shuffled"):
        Study({"sources": "zipf", "encoders": {"b": bert}, "targets": "median"}, tmp_path / "out")

"""The parser trains and is scored in a stock `Trainer`."""

import re
import shutil

import pytest
import torch
from transformers import Trainer, TrainingArguments

from tests.helpers import ROOT
from tests.models.tools import encoders
from tilt_hf import (
    AttachmentScores,
    DataCollatorForDependencyParsing,
    TiltConfig,
    TiltError,
    TiltForDependencyParsing,
    parser_vocabulary,
    read_conllu,
)


def parser_trainer(treebank, folder, encoder="transformer", **arguments):
    train = read_conllu(treebank / "train.conllu")
    tokenizer, values = parser_vocabulary(train)
    torch.manual_seed(0)
    config = TiltConfig(encoder, hidden_size=24, num_hidden_layers=1, bidirectional=True, **values)
    collator = DataCollatorForDependencyParsing(tokenizer, config)
    defaults = {"remove_unused_columns": False, "max_steps": 40, "learning_rate": 0.02}
    args = TrainingArguments(
        folder, per_device_eval_batch_size=2, save_strategy="no", **defaults | arguments
    )
    model = TiltForDependencyParsing(config)
    return Trainer(model, args, collator, train, compute_metrics=collator.compute_metrics)


def with_unseen_relations(row):
    changes = {"obj": "obj:new", "amod": "unheard_of"}
    return {"relations": [changes.get(name, name) for name in row["relations"]]}


@encoders
def test_trainer_reports_the_scores_of_the_models_own_parses(encoder, treebank, tmp_path):
    trainer = parser_trainer(treebank, tmp_path, encoder)
    trainer.train()
    collator = trainer.data_collator
    dev = read_conllu(treebank / "dev.conllu").map(with_unseen_relations)
    result = trainer.predict(dev)

    parses = trainer.model.parse(list(dev["words"]), collator.tokenizer)
    parses = [{"heads": heads, "relations": relations} for heads, relations in parses]
    scores = AttachmentScores().compute(predictions=parses, references=dev)
    assert {name: result.metrics[f"test_{name}"] for name in scores} == scores
    assert 0.5 < scores["las"] < scores["uas"]
    assert scores["words"] == sum(map(len, dev["words"]))
    assert scores["punctuation_words"] == len(dev)
    assert collator.decode(result.predictions) == parses
    assert collator.decode(trainer.predict(dev.select_columns("words")).predictions) == parses


def test_the_manuals_script_learns_to_parse(treebank, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/models.md").read_text("utf-8")
    [script] = re.findall('```python title="parser.py"\n(.*?)```', page, re.S)
    monkeypatch.chdir(shutil.copytree(treebank, tmp_path / "data"))
    exec(script, {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 0.8


@pytest.mark.parametrize(
    ("name", "value"), [("remove_unused_columns", True), ("label_smoothing_factor", 0.1)]
)
def test_a_setting_that_cannot_work_is_named(name, value, treebank, tmp_path):
    with pytest.raises(ValueError, match=name):
        parser_trainer(treebank, tmp_path, **{name: value}).train()


def test_a_config_without_the_relations_is_refused(treebank):
    train = read_conllu(treebank / "train.conllu")
    collator = DataCollatorForDependencyParsing(parser_vocabulary(train)[0], TiltConfig())
    with pytest.raises(TiltError, match="id2label"):
        collator([train[0]])


def test_the_reader_leaves_out_ranges_and_empty_nodes(tmp_path):
    lines = [
        "# text = don't.",
        "1-2\tdon't\t_\t_\t_\t_\t_\t_\t_\t_",
        "1\tdo\t_\tVERB\t_\t_\t0\troot\t_\t_",
        "2\tn't\t_\tPART\t_\t_\t1\tadvmod\t_\t_",
        "2.1\tgo\t_\tVERB\t_\t_\t_\t_\t_\t_",
        "3\t.\t_\tPUNCT\t_\t_\t1\tpunct\t_\t_",
    ]
    (tmp_path / "one.conllu").write_text("\n".join(lines))
    assert read_conllu(tmp_path / "one.conllu").to_dict() == {
        "words": [["do", "n't", "."]],
        "heads": [[0, 1, 1]],
        "relations": [["root", "advmod", "punct"]],
        "punctuation": [[False, False, True]],
    }
    with pytest.raises(TiltError, match=r"two\.conllu"):
        read_conllu(tmp_path / "two.conllu")

import gzip
import shutil

import numpy as np
import pytest
from udtools import udeval

from tests.helpers import BIN, MICRO, history, run
from tilt_hf import TiltError, evaluate_run, transfer
from tilt_hf.cli.main import main
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.tasks.metrics import AttachmentScores
from tilt_hf.training.transfer.run_trainer import TrainingOrder


@pytest.fixture
def micro(pretrained, treebank, tmp_path):
    def train(name="run", model=None, **settings):
        settings = MICRO | {"task": "parse", "data": treebank} | settings
        return transfer(model or pretrained(objective="mlm"), tmp_path / name, **settings)

    return train


def official(gold, system):
    scores = udeval.evaluate(*(udeval.load_conllu_file(str(path)) for path in (gold, system)))
    return scores["UAS"].f1, scores["LAS"].f1


def test_punctuation_and_subtypes_are_named_conventions():
    gold = {"heads": [2, 0, 2, 2], "relations": ["nsubj:pass", "root", "obj", "punct"]}
    ours = {"heads": [2, 0, 2, 3], "relations": ["nsubj", "root", "obl", "punct"]}

    def score(punctuation):
        references = [gold | {"punctuation": punctuation}]
        return AttachmentScores().compute(predictions=[ours], references=references)

    plain = {"uas": 3 / 4, "las": 2 / 4, "words": 4}
    without = {"uas_no_punct": 1, "las_no_punct": 2 / 3, "punctuation_words": 1}
    assert score([False] * 3 + [True]) == plain | without
    assert score([False] * 4) == plain | {"punctuation_words": 0}


def test_scores_on_ewt_equal_the_official_scorers(micro, shared_data, tmp_path):
    folder = shared_data("ud_en_ewt")
    finished = micro(data="ud_en_ewt", max_steps=40, batch_size=32)
    [path] = folder.glob("*test.conllu*")
    content = path.read_bytes()
    (tmp_path / "gold.conllu").write_bytes(
        gzip.decompress(content) if path.suffix == ".gz" else content
    )
    scores = official(tmp_path / "gold.conllu", finished.output_dir / "test_predictions.conllu")
    assert (finished.metrics["test_uas"], finished.metrics["test_las"]) == pytest.approx(
        scores, abs=1e-12
    )
    assert 0 < scores[1] < scores[0] < 1
    assert finished.metrics["test_words"] == 25_097


@pytest.mark.parametrize("encoder", ["transformer", "lstm"])
def test_it_learns_a_simple_grammar(encoder, micro, pretrained):
    finished = micro(
        model=pretrained(encoder, "mlm"),
        control="scratch",
        max_steps=150,
        eval_steps=50,
        learning_rate=0.03,
    )
    assert finished.metrics["test_las"] > 0.95
    assert evaluate_run(finished.output_dir) == finished.metrics


def test_a_causal_encoder_works_and_says_so(micro, pretrained, caplog):
    assert "--objective mlm" in micro("causal", pretrained()).results["notes"][-1]
    assert "--objective mlm" in caplog.text
    assert "causal" not in str(micro("masked").results["notes"])
    assert micro("random", "random").results["body"]["bidirectional"]
    assert not micro("random causal", "random", objective="clm").results["body"]["bidirectional"]


def test_a_relation_met_only_in_test_is_scored(micro, treebank, tmp_path):
    data = shutil.copytree(treebank, tmp_path / "data")
    (data / "test.conllu").write_text(
        (data / "test.conllu").read_text().replace("\tobj\t", "\tnew\t")
    )
    (data / "test.txt").write_text("A release of UD has plain text beside each treebank.")
    finished = micro(data=data)
    assert "relation new" in finished.results["notes"][-1]
    scores = official(data / "test.conllu", finished.output_dir / "test_predictions.conllu")
    assert finished.metrics["test_las"] == pytest.approx(scores[1])


def test_accumulating_changes_nothing(micro):
    settings = {"max_steps": 20, "save_steps": 7, "logging_steps": 1}
    whole, four = (micro(str(n), **settings, gradient_accumulation_steps=n) for n in (1, 4))
    assert history(four.output_dir, "loss") == pytest.approx(
        history(whole.output_dir, "loss"), 1e-3
    )


def test_batches_are_grouped_by_length_and_an_epoch_holds_each_example_once():
    class Task:
        lengths = {"train": np.random.default_rng(0).integers(1, 100, 512)}  # noqa: RUF012
        groups_by_length = True

    settings = TransferConfig(model="random", output_dir="unused", batch_size=8)
    order = TrainingOrder(Task, settings, 64)
    rows = np.array([order[index] for index in range(len(order))])
    assert sorted(rows) == list(range(512))
    lengths = Task.lengths["train"][rows].reshape(64, 8)
    assert lengths.sum() > 0.95 * 8 * lengths.max(1).sum()
    assert (np.diff(lengths[:32, 0]) < 0).sum() > 8


def test_the_parse_command(micro, pretrained, treebank, tmp_path, capsysbinary):
    folder = micro().output_dir

    def parse(content, name="input.txt"):
        (tmp_path / name).write_text(content, "utf-8")
        assert main(["parse", str(folder), str(tmp_path / name)]) == 0
        return capsysbinary.readouterr().out.decode()

    assert (
        parse((treebank / "test.conllu").read_text())
        == (folder / "test_predictions.conllu").read_text()
    )
    assert parse("", "empty.conllu") == ""
    given = "# note = kept\n1-2\tdel" + "\t_" * 8 + "\n1\tde\tde\tADP\tx\tA=B\t_\t_\t2:case\tK=V\n"
    given += "1.1\tgone" + "\t_" * 8 + "\n2\tel" + "\t_" * 8 + "\n\n"
    for before, after in zip(given.split("\n"), parse(given).split("\n"), strict=True):
        old, new = before.split("\t"), after.split("\t")
        assert old[:6] + old[8:] == new[:6] + new[8:]
        assert (old != new) == old[0].isdigit()

    (tmp_path / "out.conllu").write_text(parse("The café sees a cat .\n\n# 1\nowl\n"), "utf-8")
    assert (tmp_path / "out.conllu").read_text("utf-8").count("# text = ") == 3
    run(BIN / "udvalidate", "--lang", "ud", "--level", "2", tmp_path / "out.conllu")
    assert main(["parse", str(pretrained().output_dir), str(tmp_path / "input.txt")]) == 2


def test_data_for_another_task_is_refused(micro, corpus):
    with pytest.raises(TiltError, match=r"ptb.*\blm\b"):
        micro(data="ptb")
    with pytest.raises(TiltError, match=r"train\.txt, line 1\b.*10"):
        micro(data=corpus)

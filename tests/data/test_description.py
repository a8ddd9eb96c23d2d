from itertools import combinations

import pytest

from tilt_hf import TiltError, describe
from tilt_hf.cli.main import main
from tilt_hf.synthetic.registry import get_language


@pytest.mark.parametrize("name", ["zipf_flat_dependency", "dyck", "copy"])
def test_the_figures_equal_a_plain_count(name):
    rows = get_language(name, vocab_size=50).rows("train", 0, 60)
    arcs = [[(i, j) for i, j in enumerate(row["partner"]) if i < j] for row in rows]
    crossed = {
        (index, arc)
        for index, sentence_arcs in enumerate(arcs)
        for arc_a, arc_b in combinations(sentence_arcs, 2)
        if arc_a[0] < arc_b[0] < arc_a[1] < arc_b[1]
        for arc in (arc_a, arc_b)
    }
    depths = [
        max(sum(i <= gap < j for i, j in sentence_arcs) for gap in range(70))
        for sentence_arcs in arcs
    ]
    lengths = [j - i for sentence_arcs in arcs for i, j in sentence_arcs]
    expected = {
        "distinct words": len({word for row in rows for word in row["input_ids"]}),
        "mean length": sum(len(row["input_ids"]) for row in rows) / 60,
        "mean depth": sum(depths) / 60,
        "mean arc length": sum(lengths) / len(lengths),
        "crossed arcs (%)": 100 * len(crossed) / len(lengths),
    }
    summary = describe(name, num_sentences=60, vocab_size=50).summary()
    assert {key: summary[key] for key in expected} == pytest.approx(expected)


def test_the_slope_is_zipfs_exponent():
    summary = describe("zipf", vocab_size=200, zipf_exponent=1.3).summary()
    assert summary["rank-frequency slope"] == pytest.approx(-1.3, abs=0.03)
    assert summary["mean depth"] is None


def test_a_treebank_counts_every_arc_but_the_roots(tmp_path):
    rows = (f"{i}\tw\t_\t_\t_\t_\t{head}\tdep\t_\t_\n" for i, head in enumerate([3, 4, 0, 3], 1))
    (tmp_path / "one.conllu").write_text("".join(rows) + "\n")
    description = describe(tmp_path / "one.conllu")
    assert (description.arc_lengths, description.crossings, description.depths) == (
        {2: 2, 1: 1},
        {1: 2, 0: 1},
        {2: 1},
    )
    with pytest.raises(TiltError, match="vocab_size"):
        describe(tmp_path / "one.conllu", vocab_size=5)


def test_the_command_draws_a_corpus_beside_a_treebank(corpus, treebank, tmp_path, capsys):
    command = ["describe", str(corpus / "train.txt"), f"--treebank={treebank}"]
    assert main([*command, f"--output_dir={tmp_path}"]) == 0
    assert ["sentences", "200", "96"] in map(str.split, capsys.readouterr().out.splitlines())
    assert len(list(tmp_path.glob("s*.p??"))) == 4
    (tmp_path / ".described.json").unlink()
    assert main([*command, f"--output_dir={tmp_path}"]) == 2

"""What a study prints while it runs."""

import pytest

from tests.helpers import results, weights
from tests.study.tools import micro_study
from tilt_hf import Study
from tilt_hf.study.plan import Job
from tilt_hf.study.progress import TimeLeft, format_duration


def test_each_line_has_a_validation_score_or_the_reason_for_a_failure(
    corpus, tmp_path, in_process, capsys
):
    sources = {"good": "zipf", "bad": {"source": "dyck", "learning_rate": 1e30}}
    study = Study(micro_study(corpus, sources=sources, controls=False), tmp_path)
    study.run()
    printed = capsys.readouterr().err.splitlines()
    runs = {label: tmp_path / "runs" / run for run, label in study.runs().items()}

    def line_of(start):
        [label] = (label for label in runs if label.startswith(start))
        [number] = (number for number, line in enumerate(printed) if f": {label}" in line)
        return runs[label], printed[number], printed[(number + 1) % len(printed)]

    folder, line, _ = line_of("pretrain good")
    assert line.endswith(f"{results(folder)['metrics']['validation_loss']:.3f}")
    assert " left]" in line
    body = [tensor for name, tensor in weights(folder).items() if ".encoder." in name]
    assert results(folder)["compute"]["body_parameters"] == sum(tensor.numel() for tensor in body)

    folder, line, _ = line_of("good to text")
    assert line.endswith(f"{results(folder)['metrics']['validation_perplexity']:.1f}")
    cause = line_of("pretrain bad")[2].strip()
    assert "learning_rate" in cause
    assert line_of("bad to text")[2].endswith(cause)


def test_the_time_left_weighs_each_run_by_what_its_kind_has_cost():
    def jobs(seed):
        return [
            Job(f"{seed}/a", "pretrain", {}, f"pretrain a, seed {seed}"),
            Job(f"{seed}/b", "transfer", {"task": "lm"}, f"a to text, seed {seed}"),
        ]

    time_left = TimeLeft([*jobs(0), *jobs(1)])
    assert time_left.estimate(0) is None
    slow, quick = jobs(0)
    time_left.record(slow, 98)
    assert time_left.estimate(50) == pytest.approx(150)  # each other run is taken to be as slow
    time_left.record(quick, 8)
    assert time_left.estimate(55) == pytest.approx(55)
    time_left.record(jobs(1)[0], 98)
    assert time_left.estimate(105) == pytest.approx(5)
    time_left.record(jobs(1)[1], None)
    assert time_left.estimate(110) is None


@pytest.mark.parametrize(("seconds", "text"), [(42, "42 s"), (600, "10 min"), (9000, "2.5 h")])
def test_a_short_duration_is_not_rounded_to_nothing(seconds, text):
    assert format_duration(seconds) == text

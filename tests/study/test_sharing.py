"""Several workers on a card. The workers are real processes, and the cards are pretended."""

import json
from itertools import combinations

import pytest

from tilt_hf.study.executors import local
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Job

# It holds each run until the run that it `meets` has begun too, so an overlap needs no clock.
WORKER = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
def log(*entry):
    with open(folder / "log", "a") as file:
        file.write(json.dumps(entry) + "\\n")
for line in sys.stdin:
    run, _, settings, *_ = json.loads(line)
    log(run, "begins", os.environ["CUDA_VISIBLE_DEVICES"])
    for _ in range(2000):
        if settings["meets"] in (folder / "log").read_text():
            break
        time.sleep(0.01)
    fails = (folder / "log").read_text().count(f'{run}", "begins') <= settings["failures"]
    if fails:
        (folder / "runs" / f"{run}.failed").write_text('{"failed": "no memory", "is_final": false}')
    log(run, "ends", "")
    print("failed" if fails else "done", settings["share"], flush=True)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "pretended.py").write_text(WORKER)
    (tmp_path / "runs/r").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(local, "_PROGRAM", "pretended")
    monkeypatch.setattr(local, "_PAUSE", 0.01)
    monkeypatch.setattr(local, "gpu_count", lambda: 1)
    monkeypatch.setattr(
        local, "worker_environments", lambda *_: [{"CUDA_VISIBLE_DEVICES": "0"}] * 4
    )

    def go(**own):
        """The runs' states, and each set of runs that had the card at one time."""
        usual = {"share": 0.4, "meets": "", "failures": 0}
        jobs = {f"r/{n}": Job(f"r/{n}", "pretrain", usual | one, n) for n, one in own.items()}
        states, busy, together = {}, set(), []
        ended = lambda job, state: states.update({job.label: state})  # noqa: E731
        local.run_locally(StudyFolder(tmp_path), jobs, jobs, None, ended)
        for name, event, _ in map(json.loads, (tmp_path / "log").read_text().splitlines()):
            busy = busy | {name[2:]} if event == "begins" else busy - {name[2:]}
            together.append("".join(sorted(busy)))
        return states, together

    return go


def test_runs_share_a_card_once_their_kind_is_measured_and_while_they_fit(run):
    large = {"hidden_size": 300, "share": 0.7}
    states, together = run(a={}, b={"meets": "r/c"}, c={"meets": "r/b"}, d={}, e=large, f=large)
    assert set(states.values()) == {"done"}
    assert "bc" in together
    assert {one for one in together if len(one) > 1} <= set(map("".join, combinations("bcd", 2)))


def test_a_run_that_fails_on_a_shared_card_runs_again_alone(run):
    states, together = run(a={}, b={"meets": "r/c", "failures": 1}, c={"meets": "r/b"})
    assert states == dict.fromkeys("abc", "done")
    assert together[-2:] == ["b", ""]


def test_a_run_that_fails_alone_too_has_failed(run):
    states, _ = run(a={}, b={"meets": "r/c", "failures": 9}, c={"meets": "r/b"})
    assert states == {"a": "done", "b": "failed", "c": "done"}


@pytest.mark.parametrize(("cores", "workers"), [(1, 2), (6, 6), (64, 16)])
def test_the_cores_limit_the_workers_on_two_cards(monkeypatch, cores, workers):
    monkeypatch.setattr(local, "gpu_count", lambda: 2)
    monkeypatch.setattr(local, "_WORKER_BYTES", 1)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cards = [one["CUDA_VISIBLE_DEVICES"] for one in local.worker_environments(None, 8)]
    assert cards == ["0", "1"] * (workers // 2)

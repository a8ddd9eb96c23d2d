"""Tests several workers on one GPU. The workers are real processes, and the GPUs are simulated."""

import threading
from types import SimpleNamespace

import pytest

from tilt_hf.study.executors import local, pool, sharing
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Job

GB = 10**9
# It holds each run until those that it `meets` have begun too, so an overlap needs no clock.
WORKER = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[1])
def log(*entry):
    with open(folder / "log", "a") as file:
        file.write(json.dumps(entry) + "\\n")
for line in sys.stdin:
    run, _, settings, *_ = json.loads(line)
    log(run, "begins")
    for _ in range(2000):
        text = (folder / "log").read_text()
        if all(f"r/{other}" in text for other in settings["meets"]):
            break
        time.sleep(0.01)
    fails = text.count(f'{run}", "begins') <= settings["failures"]
    log(run, "ends")
    if fails and settings["reason"] == "dies":
        os._exit(9)
    if fails:
        failure = {"failed": settings["reason"], "is_final": False}
        (folder / "runs" / f"{run}.failed").write_text(json.dumps(failure))
    print("failed" if fails else "done", settings["peak"], flush=True)
"""


def pretend(monkeypatch, cores, cards, host=128 * GB):
    monkeypatch.setattr("tilt_hf.training.devices.gpu_memories", lambda: cards)
    monkeypatch.setattr("tilt_hf.training.devices.usable_cores", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=host))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "pretended.py").write_text(WORKER)
    (tmp_path / "runs/r").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pool, "_PROGRAM", "pretended")
    monkeypatch.setattr(local, "_PAUSE", 0.01)

    def go(*seeds, cores=4, card=12 * GB, after=None):
        """Return the runs' states, and the runs that had the card whenever one was started."""
        pretend(monkeypatch, cores, [card])
        usual = {"peak": GB, "meets": "", "failures": 0, "reason": "CUDA out of memory"}
        jobs = [
            [
                Job(f"r/{name}", "pretrain", usual | settings, name, settings.get("needs"))
                for name, settings in seed.items()
            ]
            for seed in seeds
        ]
        states, together, start = {}, [], pool.Pool.start

        def recorded(self, job):
            if has_started := start(self, job):
                beside = sorted(
                    assignment.job.label
                    for assignment in self.busy.values()
                    if assignment.job != job
                )
                together.append(job.label + "".join(beside))
            return has_started

        def ended(job, state):
            states[job.label] = state

        monkeypatch.setattr(pool.Pool, "start", recorded)
        planned = {job.run: job for seed in jobs for job in seed}
        if after:  # the other runs wait for this one, and are still of the kinds that they were
            monkeypatch.setattr(sharing, "kind_of", lambda job, _: job.settings.get("hidden_size"))
            for seed in jobs:
                seed[:] = [j if j.label == after else j._replace(needs=f"r/{after}") for j in seed]
        threads = threading.active_count()
        local.run_locally(StudyFolder(tmp_path), jobs, planned, None, ended, local.Deadline())
        assert threading.active_count() <= threads
        return states, together

    return go


def test_sixteen_kinds_of_run_fill_a_large_card_before_any_has_ended(run):
    names = "abcdefghijklmnop"
    jobs = {name: {"hidden_size": width, "meets": names} for width, name in enumerate(names)}
    states, together = run(jobs, cores=16, card=80 * GB)
    assert states == dict.fromkeys(names, "done")
    assert together[-1] == "p" + names[:-1]


def test_small_runs_of_a_seed_pass_a_large_one_but_later_seeds_wait_for_it(run):
    """The run `b` shows that its kind needs 7 of the card's 12 GB, and the others follow it."""
    large = {"hidden_size": 300, "peak": 4 * GB}
    first = {"b": large, "c": large | {"meets": "e"}, "d": large, "e": {}}
    states, together = run(first, {"f": {}}, after="b")
    assert set(states.values()) == {"done"}
    assert together[:3] == ["b", "c", "ec"]
    assert [labels[0] for labels in together[3:]] == ["d", "f"]
    assert "c" not in together[3]


@pytest.mark.parametrize("reason", ["CUDA out of memory", "CUBLAS_STATUS_NOT_INITIALIZED", "dies"])
def test_a_run_that_keeps_running_out_of_memory_gets_the_card_to_itself(run, reason):
    hungry = {"hidden_size": 300, "failures": 99, "reason": reason}
    states, together = run({"a": hungry, "b": {"meets": "a"}, "c": {"meets": "a"}})
    assert states == {"a": "failed", "b": "done", "c": "done"}
    assert together[:3] == ["a", "ba", "cab"]
    assert together[-1] == "a"


def test_a_run_that_lacked_memory_once_is_done_again(run):
    states, _ = run({"a": {"meets": "b", "failures": 1}, "b": {"meets": "a"}})
    assert states == {"a": "done", "b": "done"}


def test_another_failure_is_not_tried_again_and_does_not_end_the_sharing(run):
    after = {"needs": "r/a"}
    first = {"a": {"failures": 1, "reason": "No such column."}, "b": {}}
    states, together = run(first | {"c": after, "d": after})
    assert states == {"a": "failed", "b": "done", "c": "done", "d": "done"}
    assert [labels[0] for labels in together] == list("abcd")
    assert "c" in together[-1]


@pytest.mark.parametrize(
    ("cores", "cards", "host", "expected"),
    [
        (16, [80 * GB], 128 * GB, "0" * 16),
        (16, [80 * GB], 12 * GB, "0" * 4),
        (16, [8 * GB], 128 * GB, "00"),
        (16, [2 * GB], 128 * GB, "0"),
        (6, [80 * GB] * 2, 128 * GB, "01" * 3),
        (1, [80 * GB] * 2, 128 * GB, "01"),
    ],
)
def test_the_cores_and_both_memories_limit_the_workers(monkeypatch, cores, cards, host, expected):
    pretend(monkeypatch, cores, cards, host)
    environments = pool.worker_environments(None, share_cards=True)
    assert "".join(environment["CUDA_VISIBLE_DEVICES"] for environment in environments) == expected

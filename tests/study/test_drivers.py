"""Real drivers and workers that are interrupted, killed or doubled, and a real Slurm."""

import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import yaml

from tests.helpers import BIN, ROOT, free_port, newest_step, run, wait_for
from tests.study.tools import micro_study, run_in_process
from tilt_hf import Study

pytestmark = pytest.mark.slow

LANGUAGE_CODE = """
from tilt_hf import Language

class Counting(Language):
    words = list("0123456789")

    def sentence(self, dice):
        start = dice.between(0, 9)
        return [str((start + step) % 10) for step in range(dice.between(2, 9))]
"""


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    """Return the command for a study of a user's language, and its uninterrupted results."""
    root = tmp_path_factory.mktemp("drivers")
    (root / "own.py").write_text(LANGUAGE_CODE)
    study = micro_study(corpus, sources={"own": "own.py:Counting"}, max_steps=120, transfers=3)
    study |= {"controls": False}
    study["pretrain"] |= {"save_steps": 5, "batch_size": 8}
    study["transfer"] |= {"save_steps": 5, "patience": 0}
    (root / "study.yaml").write_text(yaml.safe_dump(study))
    whole = Study(root / "study.yaml", root / "whole", trust_code=True)
    with pytest.MonkeyPatch.context() as patch:
        run_in_process(patch)
        whole.run()
    return [BIN / "tilt-hf", "run", root / "study.yaml", "--trust_code"], whole.results()


def progress(folder):
    """Return a number that grows whenever a run saves a checkpoint or ends."""
    runs = [path for path in folder.glob("runs/*/*") if path.is_dir()]
    return sum(1000 if (run / "results.json").exists() else newest_step(run) for run in runs)


def finished_files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/*/results.json")}


def assert_like(unbroken, folder):
    assert Study.open(folder).status() == {"done": 4, "running": 0, "failed": 0, "left": 0}
    assert Study.open(folder).results().equals(unbroken[1])


def test_five_kills_and_a_ctrl_c_lose_nothing(unbroken, tmp_path):
    command, moments = [*unbroken[0], f"--output_dir={tmp_path}", "--workers=1"], random.Random(0)
    finished_times = {}

    def let_it_work(driver):
        reached = progress(tmp_path)
        wait_for(lambda: progress(tmp_path) > reached + 30, driver)
        time.sleep(moments.uniform(0, 0.2))
        finished_times.update(finished_files(tmp_path) | finished_times)
        return psutil.Process(driver.pid).children()

    for ending, kills_a_worker in ((signal.SIGKILL, True),) * 2 + ((signal.SIGKILL, False),):
        with subprocess.Popen(command) as driver:
            if kills_a_worker:
                let_it_work(driver)[0].kill()
            workers = let_it_work(driver)
            driver.send_signal(ending)
        wait_for(lambda workers=workers: not any(map(is_alive, workers)), seconds=30)
    # A background job's processes inherit an order to ignore Ctrl-C.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as driver:
        let_it_work(driver)
        assert Study.open(tmp_path).status()["failed"] == 0
        driver.send_signal(signal.SIGINT)
        assert "Traceback" not in driver.communicate()[1]
    assert driver.returncode == 130
    run(*command)
    assert_like(unbroken, tmp_path)
    assert finished_times
    assert finished_times.items() <= finished_files(tmp_path).items()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_two_drivers_never_do_the_same_run(unbroken, tmp_path):
    command = [*unbroken[0], f"--output_dir={tmp_path}", "--workers=1"]
    drivers = [subprocess.Popen(command) for _ in range(2)]
    wait_for(lambda: progress(tmp_path), drivers[0])
    wait_for(lambda: Study.open(tmp_path).status()["running"], drivers[0])
    assert [driver.wait(600) for driver in drivers] == [0, 0]
    assert_like(unbroken, tmp_path)
    logs = [log.read_text() for log in tmp_path.glob("runs/*/*.log")]
    assert [log.count("120 steps") for log in logs] == [1] * 4


@pytest.fixture
def slurm(monkeypatch):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs root and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory() as folder:  # munge must be able to reach it
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        ports = str(free_port()), str(free_port())
        with subprocess.Popen([ROOT / ".ci/slurm", folder, *ports]) as cluster:
            try:
                wait_for(lambda: cluster.poll() is not None or Path(folder, "slurmd.pid").exists())
                if cluster.returncode == 3:
                    pytest.skip("needs a host name that resolves to a loopback address")
                wait_for(lambda: "idle" in run("sinfo").stdout, cluster, 60)
                yield
                run("scancel", "--name=tilt_hf")
            finally:
                cluster.terminate()


def queue(*fields):
    listed = run("squeue", "--noheader", "--array", f"--format={' '.join(fields)}").stdout
    return [line.split() for line in listed.splitlines()]


def test_slurm_runs_arrays_in_order_and_requeues_from_a_checkpoint(slurm, unbroken, tmp_path):
    folder = tmp_path / "a $(study) é"
    command = [*unbroken[0], f"--output_dir={folder}", "--executor=slurm"]
    refusal = run(*command, "--slurm", "partition=nowhere;touch x", status=2).stderr
    assert "max_queued" in refusal

    with subprocess.Popen(command) as first:
        wait_for(lambda: len(queue("%i")) == 4, first)
        wait_for(lambda: len(list(folder.glob("runs/*/*.job"))) == 4, first)
        first.kill()  # the jobs go on
    jobs = dict(queue("%i", "%E"))
    (encoder,) = [job for job, after in jobs.items() if after == "(null)"]
    assert sum(after.startswith(f"afterany:{encoder}") for after in jobs.values()) == 3
    assert sum("_" in job for job in jobs) == 2  # an array may hold two here

    wait_for(lambda: progress(folder))
    run("scancel", "--signal=USR2", encoder)
    wait_for(lambda: dict(queue("%i", "%T"))[encoder] == "PENDING")
    assert 0 < progress(folder) < 120
    # Slurm refuses to start a job again within the second in which it was stopped.
    run("scontrol", "update", f"JobId={encoder}", "StartTime=now+3")
    run(*command)
    assert_like(unbroken, folder)
    assert {path.read_text() for path in folder.glob("runs/*/*.job")} == set(jobs)
    assert "resumed after step" in (folder / f"runs/slurm/{encoder}_0_log.out").read_text()


def test_a_job_that_slurm_cancels_for_another_is_sent_again(slurm, unbroken, tmp_path):
    with subprocess.Popen([*unbroken[0], f"--output_dir={tmp_path}", "--executor=slurm"]) as driver:
        wait_for(lambda: progress(tmp_path), driver)
        run("srun", "--partition=urgent", "--cpus-per-task=2", "true")
        assert "PREEMPTED" in run("squeue", "--states=all", "--format=%T").stdout
    assert driver.returncode == 0
    assert_like(unbroken, tmp_path)
    assert any("resumed after step" in log.read_text() for log in tmp_path.glob("runs/slurm/*.out"))


def test_slurm_runs_a_users_layer_with_no_more_jobs_than_max_queued(slurm, corpus, tmp_path):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(micro_study(corpus, controls=False)))
    command = [BIN / "tilt-hf", "run", tmp_path / "s.yaml", f"--output_dir={tmp_path}"]
    command += ["--executor=slurm", "--slurm=max_queued=1", "--trust_code", "--only=Convolution"]
    command += [f"--encoder={ROOT}/tests/user_files/layers.py:Convolution"]
    lengths = set()
    with subprocess.Popen(command, env=os.environ | {"SQUEUE_STATES": "COMPLETING"}) as driver:
        while driver.poll() is None:
            lengths.add(len(queue("%i")))
            time.sleep(0.5)
    assert (driver.returncode, max(lengths)) == (0, 1)
    assert Study.open(tmp_path).status()["done"] == 2

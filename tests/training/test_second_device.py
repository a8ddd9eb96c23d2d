"""These tests count a step's kernel launches and waits on an emulated GPU.

They also cover faults that only show on a device other than the CPU. `tests/gpu/test_runs.py`
checks that the emulated device gives the CPU's results, and the slow tests run that file.
"""

import pytest

from tests.helpers import python


@pytest.fixture(scope="module")
def measured():
    return python("from tests.device_runs import main; main()")


@pytest.mark.parametrize(
    ("run", "most_launches"),
    {
        "transformer": 190,
        "transformer lm": 170,
        "transformer probe": 150,
        "masked": 190,
        "masked parse": 310,
        "masked classify": 175,
        "lstm": 160,
        "lstm parse": 290,
        "elmo": 2500,
        "elmo classify": 2300,
    }.items(),
)
def test_a_step_of_our_models_never_waits(run, most_launches, measured):
    launches, waits, _ = measured[run]
    assert not waits
    assert 50 < launches <= most_launches


@pytest.mark.parametrize(
    ("run", "most_launches"), {"llama": 290, "llama lm": 290, "llama classify": 320}.items()
)
def test_a_hub_decoder_waits_only_for_its_own_attention_mask(run, most_launches, measured):
    launches, waits, _ = measured[run]
    assert all("transformers/masking_utils.py" in where for where in waits)
    assert sum(waits.values()) <= 2
    assert 50 < launches <= most_launches


def test_a_run_has_few_shapes(measured):
    assert len(measured["shapes"]) == 6
    assert all(1 < count <= 8 for count in measured["shapes"].values()), measured["shapes"]


def test_large_states_do_not_overflow_the_gradient_in_fp16(measured):
    assert measured["fp16 error"] < 2e-3


def test_a_run_whose_steps_are_all_skipped_stops(measured):
    assert "fp16" in measured["skipped"]
    assert "4 of 4" in measured["skipped"]


def test_scores_are_the_cpus_without_float64(measured):
    there, here = measured["copy losses"]
    assert there == pytest.approx(here, rel=1e-5)

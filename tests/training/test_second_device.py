"""What a step costs on a device that is not the CPU, and the faults that only show there.

`tests/gpu/test_runs.py` holds that it agrees with the CPU. The slow tests run that on this device.
"""

import pytest

from tests.helpers import python


@pytest.fixture(scope="module")
def found():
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
def test_a_step_of_our_models_never_waits(run, most_launches, found):
    launches, waits, _ = found[run]
    assert not waits
    assert 50 < launches <= most_launches


@pytest.mark.parametrize(
    ("run", "most_launches"), {"llama": 290, "llama lm": 290, "llama classify": 320}.items()
)
def test_a_hub_decoder_waits_only_for_its_own_attention_mask(run, most_launches, found):
    launches, waits, _ = found[run]
    assert all("transformers/masking_utils.py" in where for where in waits)
    assert sum(waits.values()) <= 2
    assert 50 < launches <= most_launches


def test_a_run_has_few_shapes(found):
    assert len(found["shapes"]) == 6
    assert all(1 < count <= 8 for count in found["shapes"].values()), found["shapes"]


def test_large_states_do_not_overflow_the_gradient_in_fp16(found):
    assert found["fp16 error"] < 2e-3


def test_a_run_whose_steps_are_all_skipped_stops(found):
    assert "overflowed in fp16 in at least 4 of 4 steps" in found["skipped"]


def test_scores_are_the_cpus_without_float64(found):
    there, here = found["copy losses"]
    assert there == pytest.approx(here, rel=1e-5)

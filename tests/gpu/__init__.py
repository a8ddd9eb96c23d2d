"""These tests compare the GPU's results with the CPU's, and do not need pytest.

If TILT_HF_REHEARSAL is set, they run on the emulated device of tests/second_device.py instead,
which must be set up before anything imports the training code.
"""

import importlib
import os

IS_REHEARSAL = bool(os.environ.get("TILT_HF_REHEARSAL"))
DEVICE = importlib.import_module("tests.second_device").DEVICE if IS_REHEARSAL else "cuda"

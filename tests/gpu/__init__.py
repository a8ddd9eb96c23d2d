"""The GPU's results against the CPU's. They need no pytest, so that they run on a bare image.

With TILT_HF_REHEARSAL set, they run on the second device instead, which must be set up before
anything imports the training code.
"""

import importlib
import os

IS_REHEARSAL = bool(os.environ.get("TILT_HF_REHEARSAL"))
DEVICE = importlib.import_module("tests.second_device").DEVICE if IS_REHEARSAL else "cuda"

"""Limits that keep the path through the package easy to follow."""

import json
import re

from tests.helpers import MICRO, ROOT, python

FILES_ENTERED = """
import inspect, json, sys
from pathlib import Path
import tilt_hf
from tilt_hf import transfer

package, entered = str(Path(tilt_hf.__file__).parent), set()

def record(frame, event, argument):
    code = frame.f_code
    is_function = event == "call" and code.co_flags & inspect.CO_OPTIMIZED
    if is_function and code.co_filename.startswith(package):
        if code.co_name == "forward":
            sys.setprofile(None)
        entered.add(code.co_filename.removeprefix(package))

sys.setprofile(record)
transfer(sys.argv[1], sys.argv[2], data=sys.argv[3], **json.loads(sys.argv[4]))
print(json.dumps(sorted(entered)))
"""


def test_a_transfer_enters_few_files_before_its_first_forward_pass(pretrained, corpus, tmp_path):
    arguments = pretrained().output_dir, tmp_path / "run", corpus, json.dumps(MICRO)
    entered = python(FILES_ENTERED, *arguments, env={"TILT_HF_CACHE": str(tmp_path / "cache")})
    assert "/training/transfer/trainer.py" in entered
    assert len(entered) <= 45, entered
    assert len([file for file in entered if file.startswith(("/data/", "/reading"))]) <= 9, entered


def test_few_files_know_of_older_formats():
    sources = {path: path.read_text("utf-8") for path in (ROOT / "tilt_hf").rglob("*.py")}
    is_lifting = re.compile(
        r"import .*\b(migrations|first_format)\b|\.(migrations|first_format) import"
    )
    knowing = [
        path
        for path, source in sources.items()
        if path.stem in ("migrations", "first_format") or is_lifting.search(source)
    ]
    assert 3 < len(knowing) <= 6, knowing

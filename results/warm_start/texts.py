"""`python results/warm_start/texts.py DIR` writes the code that the studies here train on."""

import json
import random
import sys
import sysconfig
from pathlib import Path

folder, library = Path(sys.argv[1]), Path(sysconfig.get_path("stdlib"))
FILES = {
    "python_code": [p for p in library.rglob("*.py") if not {"test", "site-packages"} & {*p.parts}],
    "c_headers": [p for p in Path("/usr/include").rglob("*.h") if p.is_file()],
}
folder.mkdir(parents=True, exist_ok=True)
for name, paths in FILES.items():
    paths.sort()
    random.Random(0).shuffle(paths)
    with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
        for path in paths:
            if file.tell() < 10_000_000:
                file.write(json.dumps({"text": path.read_text("latin-1")[:50_000]}) + "\n")

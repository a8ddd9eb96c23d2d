"""`python results/warm_start/texts.py NLTK_CORPORA DIR` writes the texts that forecast.yaml names.

NLTK_CORPORA is the folder `corpora` of NLTK's data, with gutenberg, reuters and movie_reviews.
"""

import json
import random
import sys
import sysconfig
from pathlib import Path

corpora, folder = map(Path, sys.argv[1:])
library = Path(sysconfig.get_path("stdlib"))
FILES = {
    "python_code": [p for p in library.rglob("*.py") if not {"test", "site-packages"} & {*p.parts}],
    "c_headers": list(Path("/usr/include").rglob("*.h")),
    "books_en": list((corpora / "gutenberg").glob("*.txt")),
    "news": list((corpora / "reuters").glob("t*/*")),
    "film_reviews": list((corpora / "movie_reviews").glob("*/*.txt")),
}
folder.mkdir(parents=True, exist_ok=True)
for name, paths in FILES.items():
    texts = [path.read_text("latin-1") for path in sorted(paths)]
    pieces = [text[at : at + 20_000] for text in texts for at in range(0, len(text), 20_000)]
    random.Random(0).shuffle(pieces)
    with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
        for piece in pieces:
            if file.tell() < 10_000_000:
                file.write(json.dumps({"text": piece}) + "\n")

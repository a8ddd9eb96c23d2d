"""Write a corpus with one tokenized sentence on each line, to take to another machine.

That machine then needs neither Moses nor MeCab, and its GPU does not wait for them.
"""

import argparse
import gzip
import sys
from pathlib import Path

from benchmarks.gpu.study import TOKENIZED
from tilt_hf.cli.arguments import exit_status
from tilt_hf.config.pretrain import CorpusOptions
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.text.sentences import CorpusStats, SentenceOptions
from tilt_hf.errors import require

_STREAMED_SENTENCES = 300_000  # of a Hub dataset, which is more than the study `gains` reads


def pretokenize(source: str, path: Path, language: str | None = None) -> CorpusStats:
    """Write the sentences that pretraining would keep of `source`, and return their counts.

    Raises:
        TiltError: If the source cannot be read, or `path` has another ending than `.txt.gz`.
    """
    require(path.name.endswith(TOKENIZED), f"The name {path.name} must end with {TOKENIZED}.")
    settings = CorpusOptions(language=language)
    text = TextReader.find(source, ReadOptions.of(settings))
    stats = CorpusStats()
    sentences = SentenceOptions.of(text, settings, _STREAMED_SENTENCES).sentences(text, stats)
    lines = "".join(f"{sentence}\n" for sentence in sentences)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(lines.encode(), mtime=0))  # the same text gives the same bytes
    return stats


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.pretokenize", description=__doc__)
    parser.add_argument(
        "source", help="a file, a folder, a Hub dataset or a name like wikipedia_en"
    )
    parser.add_argument("file", type=Path, help=f"to write, such as DIR/wikipedia_en{TOKENIZED}")
    parser.add_argument(
        "--language", help="whose Moses rules to use (default: the source's, or en)"
    )
    given = parser.parse_args()
    sys.exit(exit_status(lambda: print(pretokenize(given.source, given.file, given.language))))

"""Input that exceeds a limit is refused within 600 MB of extra memory and 30 s of CPU time."""

import gzip
import re

import pytest

from tests.faults.processes import Command, capped

pytestmark = pytest.mark.slow

STUDY = "sources: zipf\ntargets: probe\n"
LAUGHS = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
WORD = "{}\tw\t_\t_\t_\t_\t0\troot\t_\t_\n"
FILES = {
    "line.txt.gz": lambda: gzip.compress(b"a" * 10**7) * 1000,  # 10 GB, and no line end
    "line.csv.gz": lambda: gzip.compress(b'text,label\n"') + gzip.compress(b"a\n" * 10**6) * 900,
    "long.txt": lambda: b"a " * 10_001 + b"".join(b"\nline %d" % n for n in range(9000)),
    "long.conllu": lambda: "".join(map(WORD.format, range(1, 2002))).encode(),
    "endless.conllu.gz": lambda: gzip.compress(b"# a comment\n" * 10**5) * 5000,
    "deep.jsonl": lambda: b"[" * 10**6,
    "endless.pcfg": lambda: b"S -> S S [9] | 'a' S [1]",
    "large.pcfg": lambda: b"S -> " + b"'a' " * 10**6,
    "large.yaml": lambda: b"# a comment\n" * 10**5,
    "deep.yaml": lambda: b"title: " + b"[" * 10**5,
    "laughs.yaml": lambda: f"a0: &a0 x\n{LAUGHS}".encode(),
    "seeds.yaml": lambda: f"{STUDY}seeds: 1e12".encode(),
    "grid.yaml": lambda: f"{STUDY}seeds: 1000\ntransfers: 1000".encode(),
}
TRANSFER = "transfer --model random --preset tiny"
CASES = {
    "pretrain --source line.txt.gz": "line 1: .*50,000,000 characters",
    f"{TRANSFER} --task classify --data line.csv.gz": "line.csv.gz, line 2: .*after 100,000 lines",
    f"{TRANSFER} --data long.txt": "A sentence may have 10,000",
    f"{TRANSFER} --task parse --data long.conllu": "line 2001: .*at most 2,000 words",
    f"{TRANSFER} --task parse --data endless.conllu.gz": "line 1: .*an empty line",
    "pretrain --source deep.jsonl": "deep.jsonl: expected one JSON object",
    "pretrain --source endless.pcfg": "endless.pcfg.*max_depth",
    "pretrain --source large.pcfg": "1,000,000 symbols",
    "pretrain --source dyck --max_depth 10001": "max_depth .*10,000",
    "pretrain --lengths 2-999999999": "10,000",
    "pretrain --vocab_size 10000002": "vocab_size .*10,000,000",
    "pretrain --vocab_size 5000000": "GB.*vocab_size",
    "pretrain --source markov --vocab_size 1000000 --successors 1000": "Lower one of them",
    "pretrain --hidden_size 400000": "GB.*hidden_size",
    "pretrain --batch_size 1000000000": "GB.*gradient_accumulation_steps",
    "pretrain --batch_size 8000 --quiet": "out of memory.*gradient_accumulation_steps",
    "run large.yaml": "500,000",
    "run deep.yaml": r"\b20\b",
    "run laughs.yaml": "100,000 values",
    "run seeds.yaml": "200,000 runs",
    "run grid.yaml": "200,000",
}


@pytest.mark.parametrize("command", CASES)
def test_the_refusal_is_quick_and_names_the_limit(command, tmp_path):
    words = command.split()
    for name in FILES.keys() & words:
        (tmp_path / name).write_bytes(FILES[name]())
    words = [tmp_path / word if word in FILES else word for word in words]
    stderr = Command(*words, "--output_dir", tmp_path / "out", before=capped).ends(2)
    assert re.search(CASES[command], stderr), stderr

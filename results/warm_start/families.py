"""`python results/warm_start/families.py NAME ...` times `warm_start`, and adds to families.json.

Each family has two shapes with one head size, so the second finds the first's lessons in the cache.
"""

import json
import sys
import time
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from tilt_hf import warm_start
from tilt_hf.tasks.retrieval import copy_gain, repeated_rows

FILE = Path(__file__).with_name("families.json")
GROUPED = {"num_key_value_heads": 1}
OWN = {"llama": {}, "gpt_neox": {}, "gpt2": {}, "mistral": GROUPED | {"head_dim": 32}}
OWN |= {"qwen3": GROUPED | {"head_dim": 32}, "gemma3_text": GROUPED | {"head_dim": 32}}
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

for kind in sys.argv[1:]:
    found = {}
    for layers, width in ((4, 384), (12, 640)):
        shape = {"num_hidden_layers": layers, "hidden_size": width}
        shape |= {"num_attention_heads": width // 32} | OWN[kind]
        shape |= {"intermediate_size": 4 * width} if kind != "gpt2" else {}
        began = time.monotonic()
        model = warm_start(AutoConfig.for_model(kind, **shape), tokenizer, quiet=True)
        seconds = round(time.monotonic() - began)
        gain = copy_gain(model, repeated_rows(tokenizer, 16))
        found[f"{layers} x {width}"] = {"seconds": seconds, "copy_gain": round(gain, 1)}
    before = json.loads(FILE.read_bytes()) if FILE.is_file() else {}
    FILE.write_text(json.dumps(before | {kind: found}, indent=2) + "\n")

"""Documents, and tiny language models that read them."""

import json
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.store import Purpose, Store
from tilt_hf.data.text.subwords import train_bpe

WORDS = "the a cat dog sees likes big small café 猫 naïve and , . 12 yes no".split()  # noqa: SIM905
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
OWN = {
    "gpt2": {},
    "llama": {"intermediate_size": 32},
    "gpt_neox": {"intermediate_size": 32},
    "gemma2": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    | {"final_logit_softcapping": 2.0},
    "mistral": {"intermediate_size": 32, "num_key_value_heads": 2, "sliding_window": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 30},
    "mamba": {},
    "mpt": {"max_seq_len": 32},
    "bloom": {},
}


def texts(count, seed=0):
    generator = random.Random(seed)
    return [
        " ".join(generator.choices(WORDS, k=generator.randint(1, 60))) + "\n" * (n % 2)
        for n in range(count)
    ]


def write_documents(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


def documents_of(data, purpose=Purpose.TRAINING, **options):
    return Store(TextReader.find(str(data), ReadOptions(**options)), purpose)


def texts_of(data, **options):
    """Each line or row of one file, in its order."""
    text = TextReader.find(str(data), ReadOptions(**options, sample_by="line"))
    return [passage.text for _, passage in text.read(text.source.parts["all"])]


def save_decoder(kind, folder, positions=32):
    """With weights large enough that it has opinions."""
    folder.mkdir(parents=True)
    file = write_documents(folder / "corpus.jsonl", texts(40))
    tokenizer = train_bpe(documents_of(file), 280)
    file.unlink()
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "vocab_size": len(tokenizer)}
    config = AutoConfig.for_model(
        kind, max_position_embeddings=positions, initializer_range=0.3, **SHAPE, **ids, **OWN[kind]
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_log_probabilities(model, ids):
    logits = model(torch.tensor([ids[:-1]])).logits[0].double()
    return logits.log_softmax(1)[range(len(ids) - 1), ids[1:]].numpy()

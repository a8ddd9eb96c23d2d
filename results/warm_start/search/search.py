"""Searches for a warm start that works with a large vocabulary and a separate output layer.

Run it as `python results/warm_start/search/search.py WIKIPEDIA WORK`.
It trains each arm of `arms.yaml` that `results.jsonl` lacks, and scores it on validation only.
WIKIPEDIA is the folder of `wikipedia_en_large`, and WORK is a folder for tokens and lessons.
"""

import copy
import gzip
import json
import sys
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from variants import ExtraLessons, extra_lessons, new_embeddings

from tilt_hf.adapters import adapter_for
from tilt_hf.models.loss import summed_loss, token_losses
from tilt_hf.storage import value_digest
from tilt_hf.tasks.count_cache import (
    cache_probabilities,
    fit_mixture_weights,
    mixture_log_probabilities,
)
from tilt_hf.training.bodies.growing import grow
from tilt_hf.training.bodies.parts import layer_of, residual_projections
from tilt_hf.training.engine.kernels import CpuKernels, prepare_process
from tilt_hf.training.engine.muon import Muon
from tilt_hf.training.engine.optimization import LearningRateSchedule
from tilt_hf.warmstart.lessons import cached_lessons

HERE = Path(__file__).parent
LENGTH, ROWS, VALIDATION_ROWS = 256, 8, 512
MODELS = {  # The architecture, and the size of its BPE.
    "pythia": ("EleutherAI/pythia-14m", 16_384),
    "pythia_50k": ("EleutherAI/pythia-14m", 50_304),  # This has Pythia's own tokenizer.
}


@dataclass(frozen=True)
class Arm:
    """Holds all the settings of one run on the text."""

    start: str  # "scratch", "nanochat" or "warm"
    model: str = "pythia"
    seed: int = 100
    steps: int = 977
    rate: float = 7e-3
    tied_share: float = 1.0  # of the steps, during which the two tables stay together
    embedding_rate: float = 1.0  # as a multiple of `rate`, like the next two
    head_rate: float = 1.0
    taught_rate: float = 1.0  # of the matrices in the first two layers
    taught_scale: float = 1.0  # multiplies what reads the norms of those layers, and divides them
    stacked: str = ""  # what later layers take from the second layer's attention: "qkv" or "v"
    stacked_scale: float = 0.15  # multiplies the output of those copies
    table_decay: float = 0.1
    epsilon: float = 1e-9
    embedding_std: float = 0.04  # of what is random
    matrix_std: float = 0.04
    stream: float = 1.0  # multiplies the residual stream, in a way that changes no output
    final_gain: float = 1.0  # multiplies the last norm
    embeddings: str = "mixed"  # of a warm start; see `new_embeddings`
    frequency_prior: float = 0.0  # how far a token's id is taken for its rank by frequency
    extra: dict | None = field(default=None)  # the settings of `ExtraLessons`


def token_rows(text: Path, work: Path, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return the training and validation rows, under a BPE of the first 600 articles."""
    path = work / f"tokens_{vocab_size}.pt"
    if not path.exists():
        articles = {}
        for split in ("train", "valid"):
            with gzip.open(text / f"{split}.jsonl.gz", "rt", encoding="utf-8") as lines:
                articles[split] = [json.loads(line)["text"] for line in islice(lines, 3000)]
        if vocab_size == 50_304:
            bpe = transformers.AutoTokenizer.from_pretrained(MODELS["pythia"][0]).backend_tokenizer
        else:
            bpe = ByteLevelBPETokenizer()
            bpe.train_from_iterator(
                articles["train"][:600], vocab_size, special_tokens=["<end>"], show_progress=False
            )
        splits = []
        for texts in articles.values():
            ids = [token for one in texts for token in (0, *bpe.encode(one).ids)]
            splits.append(torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH))
        torch.save(splits, path)
    train, validation = torch.load(path)
    return train, validation[torch.linspace(0, len(validation) - 1, VALIDATION_ROWS).long()]


@torch.no_grad()
def first_weights(arm: Arm, config: transformers.PreTrainedConfig, work: Path) -> PreTrainedModel:
    """Return the model at step 0. Its two tables are one, unless the arm never ties them."""
    config.tie_word_embeddings = arm.tied_share > 0 or arm.start == "warm"
    student = taught_student(arm, config, work) if arm.start == "warm" else None
    torch.manual_seed(arm.seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    adapter_for(config).rescale(model, arm.matrix_std, arm.embedding_std)
    if arm.start == "nanochat":
        for writer in residual_projections(model).values():
            writer.weight.zero_()
        if not config.tie_word_embeddings:
            model.get_output_embeddings().weight.normal_(std=0.001)
    if student is not None:

        def draw(number: int) -> PreTrainedModel:
            small = copy.deepcopy(student)
            rows = student.get_input_embeddings().weight
            table = new_embeddings(rows, config.vocab_size, arm.embeddings, arm.frequency_prior)
            small.set_input_embeddings(torch.nn.Embedding.from_pretrained(table, freeze=False))
            small.get_output_embeddings().weight = small.get_input_embeddings().weight
            return small

        grow(draw, model)
    if arm.stacked:
        stack_attention(model, arm.stacked, arm.stacked_scale)
    last_norm = [module for name, module in model.base_model.named_children() if "norm" in name]
    for parameter in last_norm[-1].parameters():
        parameter.mul_(arm.final_gain / arm.stream)
    for module in (model.get_input_embeddings(), *residual_projections(model).values()):
        for parameter in module.parameters():
            parameter.mul_(arm.stream)
    written = residual_projections(model)
    for name, module in model.base_model.named_modules():
        if layer_of(name) in (0, 1) and name not in written:
            if isinstance(module, torch.nn.Linear):
                module.weight.mul_(arm.taught_scale)
            elif "norm" in name:
                for parameter in module.parameters():
                    parameter.div_(arm.taught_scale)
    return model.train()


def stack_attention(model: PreTrainedModel, parts: str, scale: float) -> None:
    """Give each later layer of a GPT-NeoX some of the attention weights of the second layer."""
    taught, *later = model.base_model.layers[1:]
    chosen = ["qkv".index(part) for part in parts]
    shape = model.config.num_attention_heads, 3, -1
    for layer in later:
        layer.input_layernorm.load_state_dict(taught.input_layernorm.state_dict())
        for name, source in taught.attention.named_parameters():
            target = layer.attention.get_parameter(name)
            if name.startswith("dense"):
                target.copy_(scale * source)
            else:
                target.view(shape)[:, chosen] = source.view(shape)[:, chosen]


def taught_student(arm: Arm, config: transformers.PreTrainedConfig, work: Path) -> PreTrainedModel:
    """Return the small model after the lessons of `copying`, and the arm's extra lessons."""
    student = AutoModelForCausalLM.from_pretrained(cached_lessons(config, arm.seed, {}))
    if arm.extra is not None:
        path = work / f"extra_{value_digest([arm.model, arm.seed, arm.extra])[:12]}.pt"
        if not path.exists():
            with torch.enable_grad():
                extra_lessons(student, ExtraLessons(**arm.extra), arm.seed)
            torch.save(student.state_dict(), path)
        student.load_state_dict(torch.load(path))
    return student


def optimizer_for(model: PreTrainedModel, arm: Arm) -> Muon:
    """Return Muon for the body's matrices and AdamW for the rest, at the arm's rates."""
    groups: dict[tuple[float, float, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter is model.get_input_embeddings().weight:
            kind = arm.embedding_rate, arm.table_decay, False
        elif parameter is model.get_output_embeddings().weight:
            kind = arm.head_rate, arm.table_decay, False
        elif parameter.ndim == 2:
            kind = arm.taught_rate if layer_of(name) < 2 else 1.0, 0.1, True
        else:
            kind = 1.0, 0.0, False
        groups.setdefault(kind, []).append(parameter)
    described = [
        {"params": parameters, "factor": factor, "weight_decay": decay, "muon": is_matrix}
        for (factor, decay, is_matrix), parameters in groups.items()
    ]
    return Muon(described, arm.rate, betas=(0.9, 0.98), eps=arm.epsilon, fused=True)


def untie(model: PreTrainedModel, optimizer: Muon, arm: Arm) -> Muon:
    """Give the output layer its own copy of the table and of the table's moments."""
    table = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight = torch.nn.Parameter(table.detach().clone())
    untied = optimizer_for(model, arm)
    untied.state.update(optimizer.state)
    untied.state[head] = copy.deepcopy(optimizer.state[table])
    return untied


@torch.no_grad()
def losses_of(model: PreTrainedModel, rows: Tensor) -> Tensor:
    """Return the loss of each token after a row's first, in fp32."""
    weight, losses = model.get_output_embeddings().weight, []
    for batch in rows.split(ROWS):
        with CpuKernels():
            states = model.base_model(batch, use_cache=False)[0][:, :-1].flatten(0, 1)
        targets = batch[:, 1:].flatten()
        losses.append(token_losses(states, weight, torch.zeros(len(weight)), targets)[0])
    return torch.cat(losses).view(len(rows), -1)


def copy_gain(model: PreTrainedModel) -> float:
    """Return the fall in loss on a second showing of 32 random tokens."""
    generator = torch.Generator().manual_seed(0)
    runs = torch.randint(1, model.config.vocab_size, (16, 32), generator=generator)
    losses = losses_of(model, torch.cat([runs[:, :1] * 0, runs, runs], 1))
    return round(float(losses[:, 1:32].mean() - losses[:, 33:].mean()), 2)


def run(arm: Arm, text: Path, work: Path) -> dict:
    """Train one arm, and return its validation loss with and without the counting cache."""
    architecture, vocab_size = MODELS[arm.model]
    train, validation = token_rows(text, work, vocab_size)
    model = first_weights(
        arm, AutoConfig.from_pretrained(architecture, vocab_size=vocab_size), work
    )
    optimizer = optimizer_for(model, arm)
    schedule = LearningRateSchedule("trapezoid", round(0.03 * arm.steps), arm.steps)
    order = torch.randperm(arm.steps * ROWS, generator=torch.Generator().manual_seed(arm.seed))
    copy_gains = []
    for step, batch in enumerate(train[order].split(ROWS)):
        if step % 100 == 0:
            copy_gains.append(copy_gain(model))
        if model.config.tie_word_embeddings and step == round(arm.tied_share * arm.steps):
            optimizer = untie(model, optimizer, arm)
        for group in optimizer.param_groups:
            group["lr"] = arm.rate * group["factor"] * schedule(step)
        weight, targets = model.get_output_embeddings().weight, batch[:, 1:].flatten()
        with torch.autocast("cpu", torch.bfloat16):
            with CpuKernels():
                states = model.base_model(batch, use_cache=False)[0][:, :-1].flatten(0, 1)
            loss = summed_loss(states, weight, torch.zeros(len(weight)), targets) / len(targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    scores = -losses_of(model, validation).double().flatten().numpy()
    cache = np.concatenate([cache_probabilities(row) for row in validation.tolist()])
    return {
        "loss": round(-scores.mean(), 4),
        "cached_loss": round(
            -mixture_log_probabilities(scores, cache, fit_mixture_weights(scores, cache)).mean(), 4
        ),
        "copy_gains": [*copy_gains, copy_gain(model)],
    }


def main(text: Path, work: Path) -> None:
    """Run the arms in order. The list is read again after each, so it may grow meanwhile."""
    prepare_process()
    work.mkdir(exist_ok=True)
    results = HERE / "results.jsonl"
    results.touch()
    while True:
        done = [Arm(**json.loads(line)["arm"]) for line in results.read_text().splitlines()]
        arms = yaml.safe_load((HERE / "arms.yaml").read_text())
        waiting = [settings for settings in arms if Arm(**settings) not in done]
        if not waiting:
            return
        began = time.process_time()
        record = {"arm": waiting[0], **run(Arm(**waiting[0]), text, work)}
        record["cpu_seconds"] = round(time.process_time() - began)
        with results.open("a") as file:
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

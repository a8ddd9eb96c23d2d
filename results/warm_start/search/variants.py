"""Every form of the extra lessons and of the new embeddings that the search tried."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tilt_hf.models.loss import summed_loss
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tokens import FIRST_WORD_ID
from tilt_hf.training.engine.kernels import CpuKernels
from tilt_hf.training.engine.muon import Muon
from tilt_hf.training.engine.optimization import LearningRateSchedule

LENGTH = 256
FREQUENCY_ROW = 0  # The lessons never use the padding token, so its row holds this direction.


@dataclass(frozen=True)
class ExtraLessons:
    """Holds the settings of the lessons that follow `copying`, over embeddings drawn afresh."""

    steps: int = 500
    rows: int = 4
    rate: float = 1.5e-3
    muon: bool = False
    embeddings: str = "mixed"
    learns_table: bool = False  # whether the rows that the embeddings are mixed from train too
    words: int = 1024  # Above 1,024, the softmax is estimated from a sample of the words.
    zipf_exponent: float = 0.0
    word_share: float = 0.2  # of a row's additions that are one earlier word
    phrase_share: float = 0.2  # and that are an earlier stretch of 2 to 5 words
    language: str | None = None  # a language of the package, in place of those two shares


def log_frequencies(count: int, exponent: float) -> Tensor:
    """Return the log-probability of each rank under Zipf's law."""
    return (-exponent * torch.arange(1, count + 1).log()).log_softmax(0)


def mixed_rows(rows: Tensor, count: int) -> Tensor:
    """Return Gaussian vectors with the mean and the covariance of the words' rows."""
    words = rows[FIRST_WORD_ID:]
    mean = words.mean(0)
    return mean + torch.randn(count, len(words)) @ (words - mean) / len(words) ** 0.5


def new_embeddings(rows: Tensor, count: int, kind: str, frequency_prior: float = 0.0) -> Tensor:
    """Return `count` embeddings from the lessons' table `rows`.

    The kind "source" is mostly one word of the lessons, and "mixed" is a mixture of all of them.
    """
    if kind == "source":
        chosen = rows[torch.randint(FIRST_WORD_ID, len(rows), (count,))]
        return 0.8**0.5 * chosen + 0.2**0.5 * 0.14 * torch.randn_like(chosen)
    frequencies = log_frequencies(count, frequency_prior)
    return mixed_rows(rows, count) + frequency_part(rows, frequencies - frequencies.mean())


def frequency_part(rows: Tensor, centred: Tensor) -> Tensor:
    """Return what a word's log-frequency, less the mean over words, adds to its embedding."""
    return centred[:, None] * rows[FREQUENCY_ROW]


def recurring_row(new_words: list[int], settings: ExtraLessons, dice: random.Random) -> list[int]:
    """Return a row that grows by a new word, an earlier word or an earlier stretch."""
    row = new_words[:2]
    while len(row) < LENGTH:
        draw = dice.random()
        if draw < settings.word_share:
            row.append(dice.choice(row))
        elif draw < settings.word_share + settings.phrase_share:
            start = dice.randrange(len(row) - 1)
            row += row[start : start + dice.randint(2, 5)]
        else:
            row.append(new_words[len(row)])
    return row[:LENGTH]


def extra_lessons(student: PreTrainedModel, settings: ExtraLessons, seed: int) -> None:
    """Train `student` in place. Each step gives its words new embeddings."""
    torch.manual_seed(seed)
    dice = random.Random(seed)
    rows = student.get_input_embeddings().weight
    rows.data[FREQUENCY_ROW] = 0
    body = [parameter for parameter in student.parameters() if parameter is not rows]
    matrices = [parameter for parameter in body if parameter.ndim == 2]
    others = [rows, *(parameter for parameter in body if parameter.ndim < 2)]
    groups = [
        {"params": others, "muon": False, "weight_decay": 0.0},
        {"params": matrices, "muon": settings.muon, "weight_decay": 0.0},
    ]
    optimizer = Muon(groups, settings.rate, betas=(0.9, 0.98), eps=1e-9, fused=True)
    schedule = LearningRateSchedule("trapezoid", round(0.03 * settings.steps), settings.steps)
    frequencies = log_frequencies(settings.words, settings.zipf_exponent)
    centred = frequencies - frequencies.mean()
    language = settings.language and get_language(
        settings.language, vocab_size=settings.words, lengths=LENGTH, seed=seed
    )
    losses = []
    for step in range(settings.steps):
        new_words = torch.multinomial(frequencies.exp().expand(settings.rows, -1), LENGTH, True)
        batch = torch.tensor([recurring_row(row, settings, dice) for row in new_words.tolist()])
        if language:
            made = language.sentences("train", step * settings.rows, (step + 1) * settings.rows)
            batch = torch.tensor(made.ids.tolist()) - FIRST_WORD_ID
        if settings.words <= 1024:
            words, ids, bias = torch.arange(settings.words), batch, torch.zeros(settings.words)
        else:  # The batch's words count once, and each sampled word stands for many others.
            present, ids = batch.unique(return_inverse=True)
            sampled = torch.multinomial(frequencies.exp(), 512, True)
            sampled = sampled[~torch.isin(sampled, present)]
            words = torch.cat([present, sampled])
            bias = torch.cat([torch.zeros(len(present)), -(512 * frequencies[sampled].exp()).log()])
            spare = -len(words) % 256  # Few shapes are faster.
            words = torch.nn.functional.pad(words, (0, spare))
            bias = torch.nn.functional.pad(bias, (0, spare), value=-1e4)
        source = rows if settings.learns_table else rows.detach()
        table = new_embeddings(source, len(words), settings.embeddings)
        table = table + frequency_part(rows, centred[words])
        with CpuKernels():
            states = student.base_model(inputs_embeds=table[ids], use_cache=False)[0]
        targets = ids[:, 1:].flatten()
        loss = summed_loss(states[:, :-1].flatten(0, 1), table, bias, targets) / len(targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = settings.rate * schedule(step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    tenths = [round(float(part.mean()), 3) for part in torch.tensor(losses).chunk(10)]
    print(settings, tenths, flush=True)

"""The hop languages of Kallini et al. (2024), from text that is tagged in CoNLL-U.

A third-person present verb becomes its lemma, and a marker of its number follows some words later.
"""

import numpy as np

from tilt_hf.config.pretrain import USUAL_LENGTHS, PretrainConfig
from tilt_hf.data.examples import tree_splits
from tilt_hf.data.files.resolve import Data, ReadOptions
from tilt_hf.data.files.treebank import Tree, treebank_data
from tilt_hf.data.overlap import HeldOutText, as_passages, fingerprints
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.store import Purpose
from tilt_hf.data.tokenizers import most_frequent_words, word_counts
from tilt_hf.errors import require
from tilt_hf.seeding import epoch_order
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.language import Sentences, is_word
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ragged

DISTANCE = 4
MARKERS = {"Sing": "<sing>", "Plur": "<plur>"}
_ID, _LEMMA, _UPOS, _FEATURES, _HEAD, _DEPREL = 0, 2, 3, 5, 6, 7


def _features(word: list[str]) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in word[_FEATURES].split("|"))


def _marker(tree: Tree, word: list[str]) -> str | None:
    """Many treebanks leave a plural verb's person and number to its subject."""
    own = _features(word)
    if word[_UPOS] != "VERB" or own.get("Tense") != "Pres" or own.get("VerbForm") != "Fin":
        return None
    if "Person" not in own:
        for other in tree.words:
            if other[_HEAD] == word[_ID] and other[_DEPREL].startswith("nsubj"):
                own = {"Person": "3", "Number": _features(other).get("Number", "")} | own
                own["Person"] = _features(other).get("Person", "3")
                own["Number"] = own["Number"].replace("Sing", "")  # or the verb would show it
    return MARKERS.get(own.get("Number", "")) if own.get("Person") == "3" else None


def apply_hop(tree: Tree, kind: str, distance: int) -> list[str] | None:
    """None if a marker would fall beyond the end, in any language of the family."""
    rows, is_mark = [["_".join(form.split())] for form in tree.forms], tree.punctuation
    for place, word in enumerate(tree.words):
        if marker := _marker(tree, word):
            later = [n for n in range(place + 1, len(rows)) if not is_mark[n]]
            if len(later) < distance:
                return None
            after = {"hop": later[distance - 1], "token_hop": place + distance}.get(kind, place)
            rows[place][0] = "_".join(word[_LEMMA].split())
            rows[after].append(marker)
    return [word for row in rows for word in row]


class HopSource(PretrainingSource):
    """The languages of one family have the same sentences and the same vocabulary."""

    def __init__(self, data: Data, settings: PretrainConfig) -> None:
        kind, distance = str(settings.perturb), settings.window or DISTANCE
        source = treebank_data(data, ReadOptions.of(settings))
        name, splits = source.name, tree_splits(source, Purpose.PRETRAINING, annotated=False)
        low, self.longest = (getattr(settings, n) or usual for n, usual in USUAL_LENGTHS.items())
        kept: dict[str, list[tuple[Tree, list[str]]]] = {}
        for split in ("train", "validation"):
            made = ((tree, apply_hop(tree, kind, distance)) for tree in splits.examples[split])
            kept[split] = [(t, row) for t, row in made if row and low <= len(row) <= self.longest]
        kept["train"] = kept["train"][: settings.num_sentences]
        kept["validation"] = kept["validation"][: settings.validation_sentences]
        counts = word_counts(" ".join(row) for _, row in kept["train"])
        verbs = sum(counts[marker] for marker in MARKERS.values())
        require(
            verbs and kept["validation"],
            f"{name} has no third-person present verb that {distance} words follow. {kind} needs "
            "CoNLL-U with lemmas, UPOS tags and features such as Tense=Pres.",
        )
        require(counts["_"] < verbs, f"{name} has no lemmas, which {kind} needs.")
        ranked = list(filter(is_word, most_frequent_words(counts, None)))
        self.words = list(dict.fromkeys([*ranked[: settings.vocab_size], *MARKERS.values()]))
        ids = {word: number for number, word in enumerate(self.words, FIRST_WORD_ID)}
        self._train, held_out = (
            Ragged.from_rows([ids.get(word, UNK_ID) for word in row] for _, row in own)
            for own in kept.values()
        )
        self.validation = Sentences(held_out, np.full(len(held_out.values), -1))
        self._seed = settings.data_seed

        trained, scored = (list(as_passages(t.text() for t, _ in own)) for own in kept.values())
        self.fingerprints = fingerprints(trained)
        self.seen_rate = HeldOutText.of(scored, whole=True).share_in(self.fingerprints)
        self.statistics, self.file_digests = {"training_sentences": len(self._train)}, []
        self.notes = [
            f"Of {len(splits.examples['train']):,} training sentences, {len(self._train):,} are "
            f"kept, with {verbs:,} markers. The run makes "
            f"{settings.max_steps * settings.batch_size / len(self._train):.2f} passes over them."
        ]
        controls = [[apply_hop(tree, "", distance) for tree, _ in own] for own in kept.values()]
        self.identity = {"kind": "corpus", "name": name, "perturb": kind, "window": distance}
        self.identity["sha256"] = value_digest([self.words, controls])
        self.comparison_group = self.identity["sha256"]

    def training(self, start: int, stop: int) -> Ragged:
        return self._train.take(epoch_order(self._seed, len(self._train), start, stop))

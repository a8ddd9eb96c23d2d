"""This module builds the tokenizers of tilt_hf's models, and loads and applies any tokenizer."""

import copy
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from tilt_hf.data.tokenization_saved import SavedTokenizer
from tilt_hf.errors import TiltError, require
from tilt_hf.runs import RESULTS
from tilt_hf.storage import MANIFEST, Json, value_digest
from tilt_hf.tokens import BOS, EOS, MASK, PAD, SPECIAL_TOKENS, UNK, UNK_ID, Ragged, offsets_of

WHITESPACE = r"[\s\x1c-\x1f]+"  # exactly what `str.split` splits on
_ATTACHED_ENDS = rf"\A{BOS}|{EOS}\z"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A symbol is a number, one character of a script without spaces, a word, or a punctuation mark.
_SYMBOL = rf"-?\d+|[{_UNSPACED}]\p{{M}}*|[\w&&[^{_UNSPACED}]]+|[^\w\s]"
_SYMBOLS = pre_tokenizers.Split(Regex(_SYMBOL), "removed", invert=True)
_START = "<S>"
_END = "</S>"
_PAD = "<pad>"
_WORD_END = "</w>"
_PROBE = "It's 2024: the  Café's\n猫 WON'T pay $1,000."  # Most tokenizers split this differently.
_BATCH_CHARACTERS = 200_000
_DIGESTS: dict[object, str] = {}


def word_tokenizer(
    words: Sequence[str], *, add_eos: bool = False, lowercase: bool = False
) -> PreTrainedTokenizerFast:
    """Build a tokenizer that splits on whitespace and looks up whole words.

    The special tokens come first in the vocabulary, and then `words` in their order. The tokenizer
    adds a start token, so that its output is a prompt that a causal model can continue. With
    `add_eos`, which is for bidirectional encoders, it adds the end token too.
    """
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=UNK))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WHITESPACE), "removed")
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    if not add_eos:
        # trl appends the end token to a text with no space, which must not spoil the last word.
        edges = pre_tokenizers.Split(Regex(_ATTACHED_ENDS), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([edges, tokenizer.pre_tokenizer])
        # A word decodes with the space before it, as in GPT-2: the text-generation pipeline appends
        # the decoded continuation straight to the prompt.
        tokenizer.decoder = decoders.Replace(Regex(f"^(?!{BOS}$)"), " ")
    return _with_special_tokens(tokenizer, add_eos)


def is_word_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, models.WordLevel)


def symbols_of(text: str) -> list[str]:
    """Split a text into words, numbers and punctuation marks, as `symbol_tokenizer` does.

    This does not use Python's `re`, which would split Hindi at each vowel sign.
    """
    return [symbol for symbol, _ in _SYMBOLS.pre_tokenize_str(text)]


def is_unspaced(text: str) -> bool:
    """Return whether most of a text is in a script that puts no spaces between words."""
    others = normalizers.Replace(Regex(f"[{_UNSPACED}]"), "").normalize_str(text)
    return 2 * len(others) < len(text)


def symbol_vocabulary(texts: Iterable[str], vocab_size: int | None) -> list[str]:
    """Return the vocabulary for `symbol_tokenizer`: digits, and symbols that recur in `texts`."""
    symbols: Counter[str] = Counter()
    for word, count in word_counts(texts).items():  # no symbol has a space in it
        for symbol in [word] if word.isascii() and word.isalpha() else symbols_of(word):
            symbols[symbol] += count
    numbers = set(filter(re.compile(r"-?[0-9]+").fullmatch, symbols))
    digits = ["-", *"0123456789", *(f"##{digit}" for digit in range(10))] if numbers else []
    counts = {word: symbols[word] for word in symbols.keys() - numbers - set(digits)}
    return [*SPECIAL_TOKENS, *digits, *most_frequent_words(counts_above_one(counts), vocab_size)]


def symbol_tokenizer(tokens: Sequence[str]) -> PreTrainedTokenizerFast:
    """Build a tokenizer that keeps words whole and splits numbers into digits.

    Few numbers recur, so whole numbers would mostly be unknown. Each digit after the first is
    written like `##7`, so that `15` and `1 5` get different ids.
    """
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=UNK))
    tokenizer.pre_tokenizer = _SYMBOLS
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    return _with_special_tokens(tokenizer, add_eos=True)


def _with_special_tokens(tokenizer: Tokenizer, add_eos: bool) -> PreTrainedTokenizerFast:
    """Wrap a `tokenizers` tokenizer for `transformers`, with tilt_hf's special tokens.

    Each text of a pair gets the same special tokens as a single text.
    """
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        add_bos_token=True,
        add_eos_token=add_eos,
        pad_token=PAD,
        unk_token=UNK,
        bos_token=BOS,
        eos_token=EOS,
        mask_token=MASK,
        # A causal model scores "a<s>b" as one word. A masked model reads "<mask>." as two tokens.
        split_special_tokens=not add_eos,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def batches_of_texts(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yield texts in lists of about `_BATCH_CHARACTERS` characters, to bound memory use."""
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text) + 1) > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def word_counts(texts: Iterable[str]) -> Counter[str]:
    """Count the space-separated words of `texts`."""
    counts: Counter[str] = Counter()
    for batch in batches_of_texts(texts):
        counts.update(" ".join(batch).split(" "))
    del counts[""]
    return counts


def most_frequent_words(counts: Mapping[str, int], limit: int | None) -> list[str]:
    """Return at most `limit` words, the commonest first and ties in alphabetical order."""
    words = sorted(counts.keys() - SPECIAL_TOKENS)
    return sorted(words, key=counts.__getitem__, reverse=True)[:limit]


def counts_above_one(counts: Mapping[str, int]) -> dict[str, int]:
    """Return the counts that are above 1."""
    return {key: count for key, count in counts.items() if count > 1}


def corpus_tokenizer(sentences: Iterable[str], vocab_size: int | None) -> PreTrainedTokenizerFast:
    """Build a tokenizer of the `vocab_size` most common words in `sentences`, or of all of them.

    If that vocabulary would cover every training word, the words that occur once are left out of
    it. Without this, the unknown token would never occur in training, and its loss on test data
    would be arbitrary.
    """
    counts = word_counts(" ".join(sentence.split()) for sentence in sentences)
    words = most_frequent_words(counts, vocab_size)
    if UNK not in counts and len(words) == len(counts.keys() - SPECIAL_TOKENS):
        words = most_frequent_words(counts_above_one(counts), None)
    return word_tokenizer(words)


def word_ids(vocabulary: Mapping[str, int], sentences: Sequence[str]) -> Ragged:
    """Return the word ids of single-spaced sentences, without start or end tokens."""
    lengths = [sentence.count(" ") + 1 for sentence in sentences]
    words = chain.from_iterable(" ".join(batch).split(" ") for batch in batches_of_texts(sentences))
    ids = np.fromiter(map(vocabulary.get, words, repeat(UNK_ID)), np.int32, sum(lengths))
    return Ragged(ids, offsets_of(lengths))


def without_markers(sentence: str) -> str:
    """Remove a literal `<s>` and `</s>` from a sentence's ends, so that neither occurs twice."""
    if BOS not in sentence and EOS not in sentence:
        return sentence
    words = sentence.split(" ")
    return " ".join(words[words[0] == BOS : len(words) - (words[-1] == EOS)])


def tokenizer_config_values(tokenizer: PreTrainedTokenizerBase) -> Json:
    """Return the values of a model's config that follow from its tokenizer."""
    names = ("pad_token_id", "bos_token_id", "eos_token_id")
    return {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in names}


def matches_vocab_size(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> bool:
    """Return whether the config's `vocab_size` covers the tokenizer, with at most 5% to spare."""
    return 0.95 * config.vocab_size <= len(tokenizer) <= config.vocab_size


def start_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the id to put before a scored text: the start token, or else the end token."""
    for name in ("bos", "eos", "cls"):
        if (token := getattr(tokenizer, f"{name}_token_id")) is not None:
            return token
    raise TiltError(
        "This tokenizer has no start or end token, but one must come before a text so that its "
        "first token can be scored. Use a tokenizer that has a bos_token or an eos_token."
    )


def plain_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Tokenize texts without adding special tokens. A literal `<s>` is treated as plain text."""
    return encode_texts(tokenizer, texts, add_special_tokens=False)[0]


def encode_texts(
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    pairs: Sequence[str] | None = None,
    *,
    add_special_tokens: bool = True,
    max_length: int | None = None,
) -> tuple[list[list[int]], list[list[int]] | None]:
    """Tokenize texts or pairs of texts, without the cost of computing offsets and masks.

    Returns:
        The ids of each text, and the token type ids. The latter are None unless `pairs` is given
        and the tokenizer's model takes them.
    """
    has_types = pairs is not None and "token_type_ids" in tokenizer.model_input_names
    if not tokenizer.is_fast:
        truncation = {"truncation": True, "max_length": max_length} if max_length else {}
        options = {"add_special_tokens": add_special_tokens, "split_special_tokens": True}
        batch = tokenizer(texts, pairs, verbose=False, **options, **truncation)
        return batch["input_ids"], batch["token_type_ids"] if has_types else None
    backend = tokenizer.backend_tokenizer  # Each ordinary call resets these three settings.
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    if max_length:
        backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    inputs = list(texts if pairs is None else zip(texts, pairs, strict=True))
    rows = backend.encode_batch_fast(inputs, add_special_tokens=add_special_tokens)
    return [row.ids for row in rows], [row.type_ids for row in rows] if has_types else None


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a digest of the vocabulary and the rules that decide which ids a text gets."""
    ends = start_id(tokenizer), tokenizer.eos_token_id
    key = (hashlib.sha256(serialize_tokenizer(tokenizer).encode()).digest(), *ends)
    if key not in _DIGESTS:  # sorting a large vocabulary is slow, and a run asks several times
        rules = json.loads(serialize_tokenizer(tokenizer)) if tokenizer.is_fast else {}
        # Splitting off a start or end token that a tool has attached changes the id of no word.
        steps = (rules.get("pre_tokenizer") or {}).get("pretokenizers", [])
        if len(steps) == 2 and steps[0].get("pattern") == {"Regex": _ATTACHED_ENDS}:
            rules["pre_tokenizer"] = steps[1]
        parts = [rules.get(name) for name in ("normalizer", "pre_tokenizer", "model")]
        _DIGESTS[key] = value_digest([parts, tokenizer.get_vocab(), *ends])
    return _DIGESTS[key]


def serialize_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a tokenizer's rules as a string, without its padding and truncation settings."""
    if not tokenizer.is_fast:
        return json.dumps([type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer(_PROBE).data])
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer.backend_tokenizer.to_str()


def with_pair_separator(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return a tokenizer that puts a token between the two texts of a pair.

    GPT-2's tokenizer, for example, does not, so it is copied and given a separator.
    """
    if tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add():
        return tokenizer
    separator = tokenizer.sep_token or tokenizer.eos_token
    require(
        separator and tokenizer.is_fast,
        "This tokenizer has no separator or end token to put between the two texts of a pair. "
        "Use a fast tokenizer that has one, or leave out text_pair_column.",
    )
    without_special = plain_ids(tokenizer, ["a"])[0]
    with_special = tokenizer("a").input_ids
    start = with_special.index(without_special[0]) if without_special else len(with_special)
    before, after = map(
        tokenizer.convert_ids_to_tokens,
        (with_special[:start], with_special[start + len(without_special) :]),
    )
    copied = copy.deepcopy(tokenizer)
    copied.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", separator, "$B:1", *after],
        special_tokens=[
            (t, tokenizer.convert_tokens_to_ids(t)) for t in {*before, separator, *after}
        ],
    )
    return copied


def elmo_tokenizer() -> PreTrainedTokenizerFast:
    """Build ELMo's tokenizer, which turns each word into its UTF-8 bytes.

    The last byte of a word has a separate id, which marks where the word ends.
    """
    # `ByteLevel` writes a visible byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    replacements = (symbol for symbol in alphabet if ord(symbol) > 255)
    symbols = [chr(byte) if chr(byte) in alphabet else next(replacements) for byte in range(256)]
    tokens = [*symbols, *(symbol + _WORD_END for symbol in symbols), _START, _END, _PAD]

    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WHITESPACE), "removed"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        add_bos_token=True,
        add_eos_token=True,
        bos_token=_START,
        eos_token=_END,
        pad_token=_PAD,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def read_tokenizer(folder: Path) -> PreTrainedTokenizerBase:
    """Load the tokenizer in `folder` so that it gives the ids that its `tokenizer.json` does."""
    config_file = folder / "tokenizer_config.json"
    class_name = (
        json.loads(config_file.read_bytes()).get("tokenizer_class") if config_file.is_file() else ""
    )
    if class_name == SavedTokenizer.__name__:
        SavedTokenizer.register_for_auto_class()
        return SavedTokenizer.from_pretrained(folder)
    is_ours = any((folder / name).is_file() for name in (RESULTS, MANIFEST))
    if is_ours and class_name == PreTrainedTokenizerFast.__name__:
        return _with_pair_template(PreTrainedTokenizerFast.from_pretrained(folder))
    return _matching_tokenizer_json(
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False), folder
    )


def _with_pair_template(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Give text pairs start and end tokens, if the tokenizer adds them only to single texts."""
    added = tokenizer("")["input_ids"]
    if added and not tokenizer.num_special_tokens_to_add(pair=True):
        tokenizer.add_bos_token = added[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = added[-1] == tokenizer.eos_token_id
    return tokenizer


def _matching_tokenizer_json(
    tokenizer: PreTrainedTokenizerBase, folder: Path
) -> PreTrainedTokenizerBase:
    """Return `tokenizer`, or a replacement if its ids differ from those of `tokenizer.json`.

    `AutoTokenizer` rebuilds a tokenizer by the rules of the model's architecture, which may not be
    the saved ones.
    """
    file = folder / "tokenizer.json"
    config_file = folder / "tokenizer_config.json"
    if not (file.is_file() and tokenizer.is_fast):
        return tokenizer
    saved = Tokenizer.from_file(str(file))
    saved.no_padding()
    saved.no_truncation()
    sets_space = config_file.is_file() and "add_prefix_space" in json.loads(
        config_file.read_bytes()
    )
    text = f" {_PROBE}" if sets_space else _PROBE
    file_ids, loaded_ids = (
        candidate.encode(text, add_special_tokens=False).ids
        for candidate in (saved, tokenizer.backend_tokenizer)
    )
    if file_ids == loaded_ids:
        return tokenizer
    known = saved.get_vocab()
    special = {k: v for k, v in tokenizer.special_tokens_map.items() if str(v) in known}
    if saved.num_special_tokens_to_add(False) == 0:
        saved.post_processor = tokenizer.backend_tokenizer.post_processor
    return PreTrainedTokenizerFast(
        tokenizer_object=saved, model_max_length=tokenizer.model_max_length, **special
    )


def reloadable_tokenizer(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> PreTrainedTokenizerBase:
    """Return the tokenizer in a form that gives the same ids after it is saved beside `config`.

    For some architectures, such as Qwen2, `AutoTokenizer` ignores the saved class and rebuilds the
    tokenizer by that architecture's rules, unless the class is defined in the folder itself.
    """
    tokens = tokenizer.convert_ids_to_tokens(range(0, len(tokenizer), 1 + len(tokenizer) // 50))
    texts = [" ".join(filter(None, tokens)), _PROBE]

    def reloads(candidate: PreTrainedTokenizerBase, folder: str) -> bool:
        config.save_pretrained(folder)
        candidate.save_pretrained(folder)
        with suppress(Exception):  # the wrong class may fail in any way
            reloaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return bool(reloaded(texts).input_ids == tokenizer(texts).input_ids)
        return False

    with TemporaryDirectory() as folder:
        if reloads(tokenizer, folder):
            return tokenizer
        SavedTokenizer.register_for_auto_class()
        saved = SavedTokenizer.from_pretrained(folder)
        require(
            reloads(saved, folder),
            f"If this tokenizer were saved with a {config.model_type} model, AutoTokenizer would "
            "reload it so that it gives different ids. Use that architecture's own tokenizer.",
        )
        return saved

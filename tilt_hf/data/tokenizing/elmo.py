"""ELMo's tokenizer: the UTF-8 bytes of each word, with its last byte marked."""

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tilt_hf.data.tokenizing.words import WHITESPACE
from tilt_hf.models.configuration_elmo import END_ID, START_ID

_START, _END, _PAD, _WORD_END = "<S>", "</S>", "<pad>", "</w>"


def elmo_tokenizer() -> PreTrainedTokenizerFast:
    # `ByteLevel` writes a visible byte as itself, and the others, in order, from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
    symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokens = [*symbols, *(symbol + _WORD_END for symbol in symbols), _START, _END, _PAD]

    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], end_of_word_suffix=_WORD_END))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WHITESPACE), "removed"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_START} $A {_END}", special_tokens=[(_START, START_ID), (_END, END_ID)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=_START,
        eos_token=_END,
        pad_token=_PAD,
        split_special_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )

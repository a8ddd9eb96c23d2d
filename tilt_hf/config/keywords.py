"""These classes type the public functions' keywords. `python docs/reference.py` writes them."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

    DatasetLike: TypeAlias = Dataset | IterableDataset | Mapping[str, Dataset | IterableDataset]
    ModelLike: TypeAlias = PreTrainedModel | PreTrainedConfig
    TokenizerLike: TypeAlias = PreTrainedTokenizerBase
else:  # Placeholders let the settings load without importing these libraries.
    DatasetLike, ModelLike, TokenizerLike = (
        type(name, (), {}) for name in ("DatasetLike", "ModelLike", "TokenizerLike")
    )


class RunKeywords(TypedDict, total=False):
    model_size: str | None
    encoder: str | type | None
    hidden_size: int | None
    num_hidden_layers: int | None
    num_attention_heads: int | None
    intermediate_size: int | None
    lstm_hidden_size: int | None
    encoder_options: str | Sequence[str] | Mapping[str, object] | None
    use_positions: bool | None
    attention_every: int | None
    match_parameters: bool | None
    batch_size: int | None
    learning_rate: float | None
    lr_scheduler_type: str | None
    warmup_steps: float | None
    optimizer: str | None
    initializer_range: float | None
    embedding_std: float | None
    weight_decay: float | None
    adam_beta1: float | None
    adam_beta2: float | None
    adam_epsilon: float | None
    max_grad_norm: float | None
    dropout: float | None
    mixed_precision: str | None
    gradient_accumulation_steps: int | None
    gradient_checkpointing: bool | None
    use_cpu: bool | None
    torch_compile: bool | None
    logging_steps: int | None
    save_steps: int | None
    report_to: str | Sequence[str] | None
    project: str | None
    run_name: str | None
    quiet: bool | None
    push_to_hub: bool | None
    hub_model_id: str | None
    hub_private_repo: bool | None
    hub_revision: str | None
    hub_token: str | None
    preset: str | None
    include: str | Sequence[str] | None
    trust_code: bool | None


class CorpusKeywords(TypedDict, total=False):
    train_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    validation_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    test_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    train_split_name: str | None
    validation_split_name: str | None
    test_split_name: str | None
    column_names: str | Sequence[str] | None
    delimiter: str | None
    skiprows: int | None
    document_separator: str | None
    min_length: int | None
    max_length: int | None
    split_long: bool | None
    tokenization: str | None
    language: str | None
    text_column: str | int | None
    encoding: str | None
    sample_by: str | None
    num_sentences: int | None
    whole_corpus: bool | None
    source_config: str | None
    source_split: str | None
    source_revision: str | None


class LessonKeywords(RunKeywords, CorpusKeywords, total=False):
    vocab_size: int | None
    lengths: str | int | Mapping[int, int] | None
    lengths_from: str | PathLike[str] | None
    zipf_exponent: float | None
    open_probability: float | None
    max_depth: int | None
    successors: int | None
    pack_length: int | None
    switches: str | None
    held_out_words: int | None
    language_options: str | Sequence[str] | None
    data_seed: int | None
    perturb: str | None
    window: int | None
    architecture: str | PathLike[str] | type | ModelLike | None
    new_tokenizer: bool | None
    word_tokenizer: bool | None
    sinusoidal_positions: bool | None
    keep_weights: bool | None
    objective: str | None
    mlm_probability: float | None
    mask_replace_prob: float | None
    random_replace_prob: float | None
    max_steps: int | None
    eval_steps: int | None
    keep_steps: int | Sequence[int] | None
    stop_accuracy: float | None
    validation_sentences: int | None


class PretrainKeywords(LessonKeywords, total=False):
    seed: int | None
    tokenizer: str | PathLike[str] | TokenizerLike | None


class TransferKeywords(RunKeywords, total=False):
    seed: int | None
    held_out: bool | None
    fresh_embeddings: bool | None
    tokenizer: str | PathLike[str] | TokenizerLike | None
    num_examples: int | None
    good_column: str | int | None
    bad_column: str | int | None
    paradigm_column: str | int | None
    pair_order: str | None
    known_words_only: bool | None
    text_pair_column: str | int | None
    input_column: str | int | None
    train_size: int | None
    max_length: int | None
    lora: bool | None
    metric_for_best_model: str | None
    classes: str | Sequence[str] | None
    shots: int | None
    sample_by: str | None
    pack_length: int | None
    num_documents: int | None
    train_tokens: int | None
    count_cache: bool | None
    tokenization: str | None
    language: str | None
    lengths: str | int | Mapping[int, int] | None
    max_depth: int | None
    open_probability: float | None
    switches: str | None
    language_options: str | Sequence[str] | None
    perturb: str | None
    window: int | None
    train_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    validation_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    test_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    train_split_name: str | None
    validation_split_name: str | None
    test_split_name: str | None
    column_names: str | Sequence[str] | None
    delimiter: str | None
    skiprows: int | None
    document_separator: str | None
    revision: str | None
    control: str | None
    objective: str | None
    freeze_encoder: bool | None
    trainable: str | Sequence[str] | None
    parts: str | Sequence[str] | None
    layers: int | Sequence[int] | None
    body_seed: int | None
    task: str | None
    data: str | PathLike[str] | type | DatasetLike | None
    data_config: str | None
    text_column: str | int | None
    label_column: str | int | None
    encoding: str | None
    embedding_init: str | None
    tie_embeddings: bool | None
    embedding_epsilon: float | None
    grow_into: str | PathLike[str] | ModelLike | None
    layer_slowdown: float | None
    vocab_size: int | None
    learning_rates: float | Sequence[float] | None
    max_steps: int | None
    num_train_epochs: float | None
    eval_steps: int | None
    patience: int | None
    compute_metrics: str | Callable[..., Mapping[str, Any]] | None
    preprocess_logits_for_metrics: str | Callable[..., Any] | None


class ScoreKeywords(TypedDict, total=False):
    revision: str | None
    text_column: str | int | None
    label_column: str | int | None
    encoding: str | None
    tokenizer: str | PathLike[str] | TokenizerLike | None
    pack_length: int | None
    shots: int | None
    num_examples: int | None
    num_documents: int | None
    held_out: bool | None
    seed: int | None
    good_column: str | int | None
    bad_column: str | int | None
    paradigm_column: str | int | None
    pair_order: str | None
    known_words_only: bool | None
    sample_by: str | None
    data_config: str | None
    classes: str | Sequence[str] | None
    text_pair_column: str | int | None
    train_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    validation_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    test_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    train_split_name: str | None
    validation_split_name: str | None
    test_split_name: str | None
    column_names: str | Sequence[str] | None
    delimiter: str | None
    skiprows: int | None
    document_separator: str | None
    lengths: str | int | Mapping[int, int] | None
    max_depth: int | None
    open_probability: float | None
    switches: str | None
    language_options: str | Sequence[str] | None
    perturb: str | None
    window: int | None
    vocab_size: int | None
    compute_metrics: str | Callable[..., Mapping[str, Any]] | None
    preprocess_logits_for_metrics: str | Callable[..., Any] | None
    include: str | Sequence[str] | None


class AuditKeywords(TypedDict, total=False):
    text_column: str | int | None
    label_column: str | int | None
    input_column: str | int | None
    text_pair_column: str | int | None
    encoding: str | None
    train_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    validation_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    test_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    train_split_name: str | None
    validation_split_name: str | None
    test_split_name: str | None
    column_names: str | Sequence[str] | None
    delimiter: str | None
    skiprows: int | None


class LanguageKeywords(TypedDict, total=False):
    seed: int | None
    vocab_size: int | None
    min_length: int | None
    max_length: int | None
    encoding: str | None
    lengths: str | int | Mapping[int, int] | None
    zipf_exponent: float | None
    open_probability: float | None
    max_depth: int | None
    successors: int | None
    pack_length: int | None
    switches: str | None
    language_options: str | Sequence[str] | None
    perturb: str | None
    window: int | None


class DescribeKeywords(LanguageKeywords, total=False):
    train_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    validation_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    test_file: str | PathLike[str] | Sequence[str | PathLike[str]] | None
    train_split_name: str | None
    validation_split_name: str | None
    test_split_name: str | None
    column_names: str | Sequence[str] | None
    delimiter: str | None
    skiprows: int | None
    document_separator: str | None
    split_long: bool | None
    tokenization: str | None
    language: str | None
    text_column: str | int | None
    sample_by: str | None
    whole_corpus: bool | None
    source_config: str | None
    source_split: str | None
    source_revision: str | None

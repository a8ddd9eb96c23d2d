format_version: 1
title: Tuning the warm start and scratch
question: >
  Which rate and initialisation suit each arm of a 2 × 128 Llama on 2M tokens of Wikipedia? One seed,
  which the confirmation does not use, and validation data only.
preset: small
split: validation
seeds: [100]
sources:
  copying: {embedding_std: 0.14, targets: [warm, warm_adamw]}
  small_embeddings: {source: copying, embedding_std: 0.07, targets: other_lessons}
  half_length: {source: copying, embedding_std: 0.14, max_steps: 800, targets: other_lessons}
encoders:
  warm: {architecture: ./llama, controls: false, transfer: {embedding_init: source}}
  scratch: {architecture: ./llama, sources: [], controls: scratch}
pretrain: {mixed_precision: "no"}
transfer:
  tokenizer: bpe
  freeze_encoder: false
  optimizer: muon
  initializer_range: 0.04
  embedding_std: 0.14
targets:
  warm: &text
    {task: lm, data: wikipedia_en_large, train_tokens: 2000000, encoders: warm,
     sweep: {learning_rate: [3e-3, 6e-3, 1.2e-2]}}
  scratch: {<<: *text, encoders: scratch, sweep: {learning_rate: [6e-3, 1.2e-2]}}
  scratch_small_embeddings: {<<: *text, encoders: scratch, embedding_std: 0.05, sweep: {learning_rate: [8e-3]}}
  scratch_large_embeddings: {<<: *text, encoders: scratch, embedding_std: 0.3, sweep: {learning_rate: [8e-3]}}
  warm_adamw: {<<: *text, optimizer: adamw, warmup_steps: 0.2, sweep: {learning_rate: [3e-3]}}
  scratch_tiny_embeddings: {<<: *text, encoders: scratch, embedding_std: 0.02, sweep: {learning_rate: [8e-3]}}
  scratch_small_matrices:
    {<<: *text, encoders: scratch, initializer_range: 0.02, embedding_std: 0.05, sweep: {learning_rate: [8e-3]}}
  other_lessons: {<<: *text, sweep: {learning_rate: [7e-3]}}

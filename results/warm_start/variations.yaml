format_version: 1
title: Two variations on the tuned warm start
question: >
  Does markov_topics add to the lessons, and does AdamW keep them if attention is frozen? The seed is
  tuning.yaml's, and the data is validation only.
preset: small
split: validation
seeds: [100]
sources:
  copying: {targets: frozen_attention}
  mixed:
    {source: "mixed.py:Mixed", targets: muon, word_tokenizer: true, vocab_size: 128, max_steps: 1600,
     batch_size: 5, learning_rate: 1.5e-3, lr_scheduler_type: trapezoid, warmup_steps: 0.03, weight_decay: 0,
     dropout: 0, max_grad_norm: 1, initializer_range: 0.04, embedding_std: 0.07, validation_sentences: 100}
encoders:
  warm: {architecture: ./llama, controls: false}
pretrain: {mixed_precision: "no"}
transfer: {tokenizer: bpe, embedding_init: source, initializer_range: 0.04, embedding_std: 0.14}
targets:
  muon: &text
    {task: lm, data: wikipedia_en_large, train_tokens: 2000000, freeze_encoder: false, optimizer: muon,
     learning_rate: 7e-3}
  frozen_attention:
    {<<: *text, freeze_encoder: true, trainable: [layers.0.mlp, layers.1.mlp, norms],
     optimizer: adamw, learning_rate: 6e-3}
  copying_with_muon: {task: retrieval, of: muon}
  copying_with_adamw: {task: retrieval, of: frozen_attention}

format_version: 1
title: Where the warm start stops paying
question: >
  With one seed, and the settings that were tuned for the Llama on 2M tokens of Wikipedia, does the gain
  hold for other models, amounts of text, languages and sources?
seeds: [3]  # its Llama on 2M tokens is the same two runs as in confirmation.yaml
preset: small
pretrain: {mixed_precision: "no"}
transfer: {tokenizer: bpe, freeze_encoder: false, optimizer: muon, initializer_range: 0.04, patience: 0}
sources:
  copying:
  # The same steps, rate, scales and tokens a step as the lessons.
  shuffle_dyck: &other
    {encoders: llama, targets: text, word_tokenizer: true, vocab_size: 128, open_probability: 0.5,
     pack_length: 256, max_steps: 1600, batch_size: 5, learning_rate: 1.5e-3, lr_scheduler_type: trapezoid,
     warmup_steps: 0.03, weight_decay: 0, dropout: 0, max_grad_norm: 1, initializer_range: 0.04,
     embedding_std: 0.07, validation_sentences: 100}
  procedural_set: {<<: *other, open_probability: , pack_length: , lengths: 129, batch_size: 11}
encoders:
  llama: &warm
    architecture: ./llama
    controls: false
    transfer: {embedding_init: source, embedding_std: 0.14, learning_rate: 7e-3}
  llama_scratch: &scratch
    architecture: ./llama
    sources: []
    controls: scratch
    transfer: {embedding_std: 0.05, learning_rate: 8e-3}
  gpt2: {<<: *warm, architecture: ./gpt2, targets: text}
  gpt2_scratch: {<<: *scratch, architecture: ./gpt2, targets: text}
  gpt_neox: {<<: *warm, architecture: ./gpt_neox, targets: text}
  gpt_neox_scratch: {<<: *scratch, architecture: ./gpt_neox, targets: text}
  # Twice the width, and so four times the body. Rates and scales are divided by √2.
  wide:
    {<<: *warm, targets: text, hidden_size: 256, learning_rate: 1.06e-3, initializer_range: 0.028,
     embedding_std: 0.05, transfer: {embedding_init: source, embedding_std: 0.1, learning_rate: 5e-3}}
  wide_scratch:
    {<<: *scratch, targets: text, hidden_size: 256,
     transfer: {initializer_range: 0.028, embedding_std: 0.035, learning_rate: 5.7e-3}}
targets:
  little_text: {task: lm, data: wikipedia_en_large, train_tokens: 500000}
  four_passes: {task: lm, data: wikipedia_en_large, train_tokens: 500000, num_train_epochs: 4, eval_steps: 1000}
  spanish: {task: lm, data: novels_es, num_train_epochs: 2, eval_steps: 1000}
  python: {task: lm, data: python_code, train_tokens: 2000000, num_examples: 30}
  text: {task: lm, data: wikipedia_en_large, train_tokens: 2000000, eval_steps: 326}
  much_text: {task: lm, data: wikipedia_en_large, train_tokens: 8000000}
  retrieval: {of: text}
  retrieval_after_much_text: {task: retrieval, of: much_text}
  zorro: {of: text, num_examples: 500}

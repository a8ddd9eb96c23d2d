format_version: 1
title: The warm start against twice the compute
question: >
  Does a warm-started 4 × 256 Llama that trains on 2M tokens of Wikipedia draw level with a tuned one from
  scratch that gets twice the compute, all of it as new text? The settings were chosen on validation, and the seeds are new.
seeds: [21, 22, 23]
transfer: {tokenizer: bpe, freeze_encoder: false, patience: 0, count_cache: true, num_examples: 25}
sources: [copying]
encoders:
  warm:
    architecture: ./llama
    controls: false
    transfer: {grow_into: ./llama_256}
  simple:  # This arm was added after the others had run, to compare the two recipes on the same lessons.
    architecture: ./llama
    controls: false
    transfer: {grow_into: ./llama_256, embedding_init: source}
  longer:
    architecture: ./llama_256
    sources: []
    controls: scratch
    transfer:
      {optimizer: muon, learning_rate: 4e-3, embedding_std: 0.035, initializer_range: 0.028, embedding_epsilon: 0.25}
targets:
  text: &text
    {task: lm, data: wikipedia_en_large, train_tokens: 2000000, eval_steps: 326, encoders: [warm, simple]}
  # The lessons cost as many FLOP as 0.19M tokens of the text, so this is twice the warm start's total.
  more text: {<<: *text, train_tokens: 4400000, eval_steps: 717, encoders: longer}
  retrieval: {of: text, num_examples: 32}

claims:
  twice:
    says: The warm start is ahead of scratch with twice the total compute
    all: &claim
      {better: {source: copying, encoder: warm}, than: {source: scratch, encoder: longer, target: more text},
       target: text, metric: loss}
  cache:
    says: It is ahead of that model when both have a counting cache
    all: {<<: *claim, metric: cached_loss}

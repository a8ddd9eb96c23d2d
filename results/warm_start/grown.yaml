format_version: 1
title: Small lessons, grown into a larger model
question: >
  Does a 4 × 256 Llama that is grown from the lessons of a 2 × 128 one learn 2M tokens of Wikipedia better than
  a tuned one from scratch? The settings were chosen on validation, and the seeds are new.
seeds: [1, 2, 3]
transfer: {tokenizer: bpe, freeze_encoder: false, patience: 0, count_cache: true, num_examples: 25}
sources: [copying]
encoders:
  warm:
    architecture: ./llama
    controls: false
    transfer: {grow_into: ./llama_256, embedding_init: source}
  longer:
    architecture: ./llama_256
    sources: []
    controls: scratch
    transfer: {optimizer: muon, learning_rate: 4e-3, embedding_std: 0.035, initializer_range: 0.028}
targets:
  text: &text
    {task: lm, data: wikipedia_en_large, train_tokens: 2000000, eval_steps: 326, encoders: warm}
  # The lessons cost as many FLOP as 0.18M tokens of the text, so this has a little more than the same compute.
  more text: {<<: *text, train_tokens: 2200000, eval_steps: 359, encoders: longer}
  retrieval: {of: text, num_examples: 32}

claims:
  compute:
    says: The warm start is ahead of scratch at the same total compute
    all: &claim
      {better: {source: copying, encoder: warm}, than: {source: scratch, encoder: longer, target: more text},
       target: text, metric: loss}
  margin:
    says: It is 0.2 nats ahead even then
    all: {<<: *claim, margin: 0.2}
  cache:
    says: It is ahead even then when both have a counting cache
    all: {<<: *claim, metric: cached_loss}

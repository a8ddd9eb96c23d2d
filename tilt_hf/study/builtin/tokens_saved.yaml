format_version: 1
title: The real tokens that a synthetic warm start saves
question: >
  How much real text does a decoder need to reach one validation loss, after a few hundred steps
  on a formal language, from scratch, and from those same weights shuffled?
preset: tiny
presets:
  tiny:
    seeds: 3
    encoders: {decoder: {num_hidden_layers: 2, hidden_size: 64}}
    transfer: {max_steps: 600, batch_size: 32}
  small:
    transfer: {max_steps: 2000, eval_steps: 100}
  paper:
    transfer: {max_steps: 10000, eval_steps: 250}

sources:
  shuffle_dyck: {vocab_size: 128, open_probability: 0.5, pack_length: 128}
encoders:
  decoder: {architecture: EleutherAI/pythia-14m, word_tokenizer: true}
pretrain: {max_steps: 300, batch_size: 16, learning_rate: 3e-3}
targets:
  text: {data: ptb, freeze_encoder: false}
# At a constant rate, a point on a curve is what a run that stopped there would have given.
transfer: {lr_scheduler_type: constant, warmup_steps: 30, eval_steps: 50, patience: 0}
sweep:
  learning_rate: [1e-3, 3e-3, 1e-2]

claims:
  saves_text:
    says: The warm start needs fewer real tokens than scratch
    all: {better: shuffle_dyck, than: scratch, metric: tokens}
  saves_compute:
    says: It still does with its own compute counted
    all: {better: shuffle_dyck, than: scratch, metric: tokens_with_warm_start}
  more_than_scale:
    says: It needs fewer than the same weights shuffled
    all: {better: shuffle_dyck, than: shuffled/shuffle_dyck, metric: tokens}

format_version: 1
title: English against impossible languages
question: Is English learned faster than the same sentences in orders that no language has (Kallini et al. 2024)?
preset: tiny
pretrain: {vocab_size: 1000, max_steps: 600, batch_size: 32, eval_steps: 100, learning_rate: 1e-2, validation_sentences: 1000}
sources:
  english: &ptb {source: ptb}
  even_odd: {<<: *ptb, perturb: even_odd}
  local_shuffle: {<<: *ptb, perturb: local_shuffle, window: 3}
  fixed_shuffle: {<<: *ptb, perturb: fixed_shuffle}
  fresh_shuffle: {<<: *ptb, perturb: shuffle}
  marked_english: {<<: *ptb, perturb: reverse_control}
  partial_reverse: {<<: *ptb, perturb: partial_reverse}
  reverse: {<<: *ptb, perturb: reverse}
claims:
  english: {says: English is learned best, all: {better: english, than: [even_odd, local_shuffle, fixed_shuffle, fresh_shuffle], target: source}}
  fresh: {says: A fresh shuffle is learned worst, all: {better: [even_odd, local_shuffle, fixed_shuffle], than: fresh_shuffle, target: source}}
  reversals: {says: Both reversals are harder than their control, all: {better: marked_english, than: [partial_reverse, reverse], target: source}}

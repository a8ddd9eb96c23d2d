format_version: 1
title: The search for a better language, first round
question: >
  Which languages, mixtures and settings leave a frozen tiny Transformer best at the Penn Treebank?
  Each has about the pretraining compute of nested brackets.
preset: tiny
seeds: 1
split: validation
controls: false
targets: ptb

# A mixture whose parts spell their words differently has half the vocab_size, so 500 words in all.
sources:
  nesting: zipf_nesting_dependency
  flat: zipf_flat_dependency
  queue: zipf_queue_dependency
  nesting_depth_2: {source: zipf_nesting_dependency, max_depth: 2}
  nesting_open_0.25: {source: zipf_nesting_dependency, open_probability: 0.25}
  nesting_100_words: {source: zipf_nesting_dependency, vocab_size: 100}
  dyck:
  shuffle_dyck:
  copy:
  reverse:
  cross_serial:
  phrases: {source: phrases.pcfg, min_length: 6, max_steps: 1100}  # its sentences are shorter
  markov:
  markov_4: {source: markov, successors: 4}
  markov_64: {source: markov, successors: 64}
  topics: log_linear_nesting_dependency
  topics_depth_2: {source: log_linear_nesting_dependency, max_depth: 2}
  markov+copy:
  markov+log_linear:
  markov+dyck: {vocab_size: 250}
  markov+nesting: {source: markov+zipf_nesting_dependency, vocab_size: 250}
  3*markov+nesting: {source: 3*markov+zipf_nesting_dependency, vocab_size: 250}
  markov+3*nesting: {source: markov+3*zipf_nesting_dependency, vocab_size: 250}
  markov+nesting_depth_2: {source: markov+zipf_nesting_dependency, vocab_size: 250, max_depth: 2}
  markov+topics: {source: markov+log_linear_nesting_dependency, vocab_size: 250}
  markov+copy+topics: {source: markov+copy+log_linear_nesting_dependency, vocab_size: 250}

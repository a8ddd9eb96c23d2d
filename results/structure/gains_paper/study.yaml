format_version: 1
title: What the gain is made of in the paper's Transformer, with English as a positive control
question: >
  In a frozen Transformer of 3 layers and width 300, on all 10,000 words of the Penn Treebank, does
  pretraining on English leave structure that shuffling the weights destroys? Does pretraining on brackets?
preset: frugal
seeds: [60, 61, 62]  # no earlier study or pilot used these
paired: true  # a shuffled body comes from the encoder of the same seed

# Every source gets 256,000 sentences, which is about one pass over the sample of Wikipedia.
pretrain: {max_steps: 4000}
sources:
  english: {source: wikipedia_en, vocab_size: 16000}
  nesting_dependency: zipf_nesting_dependency
  markov_topics:
  flat_dependency: zipf_flat_dependency
targets: ptb
controls: [random, scratch]  # the free readout brings its own shuffled arms
readout: true

claims:
  english:
    says: With a free readout, English beats its own weights shuffled
    all: &free {better: english, than: shuffled/english, target: "ptb, free readout"}
  nesting:
    says: With a free readout, nesting dependency beats its own weights shuffled
    all: {<<: *free, better: nesting_dependency, than: shuffled/nesting_dependency}
  markov_topics:
    says: With a free readout, markov_topics beats its own weights shuffled
    all: {<<: *free, better: markov_topics, than: shuffled/markov_topics}
  flat:
    says: With a free readout, flat dependency beats its own weights shuffled
    all: {<<: *free, better: flat_dependency, than: shuffled/flat_dependency}
  nesting_over_flat:
    says: Under the paper's protocol, nesting dependency beats flat dependency
    all: {better: nesting_dependency, than: flat_dependency, target: ptb}

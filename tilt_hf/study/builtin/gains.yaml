format_version: 1
title: What each source's gain is made of, in both of the paper's encoders
question: >
  In a frozen Transformer or LSTM of 3 layers and width 300, on all 10,000 words of the Penn Treebank,
  which of Ri & Tsuruoka's sources leave structure that shuffling the weights destroys? The natural
  languages are the positive controls.
preset: frugal
seeds: [70, 71, 72, 73, 74, 75, 76, 77, 78, 79]  # no earlier study or pilot used these
paired: true  # each shuffled control is made from the pretrained model of the same seed

pretrain: {max_steps: 4000}  # every source gets 256,000 sentences
sources:
  english: {source: wikipedia_en, vocab_size: 16000}
  nesting_dependency: zipf_nesting_dependency
  markov_topics:
  flat_dependency: zipf_flat_dependency
  nesting_parenthesis: zipf_nesting_parenthesis
  flat_parenthesis: zipf_flat_parenthesis
  log_linear:
  zipf:
  uniform:
  spanish: {source: wikipedia_es, language: es, vocab_size: 16000}
  japanese: {source: wikipedia_ja, vocab_size: 16000}
encoders: [transformer, lstm]
targets: ptb
controls: [random, scratch]  # readout: true adds the shuffled controls
readout: true

# The report splits the gain of every source. These claims are the ones that were fixed in advance.
claims:
  english:
    says: With a free readout, a Transformer from English beats its own weights shuffled
    all: &free
      {better: english, than: shuffled/english, target: "ptb, free readout", encoder: transformer}
  nesting:
    says: With a free readout, a Transformer from nesting dependency beats its own weights shuffled
    all: {<<: *free, better: nesting_dependency, than: shuffled/nesting_dependency}
  markov_topics:
    says: With a free readout, a Transformer from markov_topics beats its own weights shuffled
    all: {<<: *free, better: markov_topics, than: shuffled/markov_topics}
  flat:
    says: With a free readout, a Transformer from flat dependency beats its own weights shuffled
    all: {<<: *free, better: flat_dependency, than: shuffled/flat_dependency}
  nesting_over_flat:
    says: Under the paper's protocol, nesting dependency beats flat dependency in a Transformer
    all: {better: nesting_dependency, than: flat_dependency, target: ptb, encoder: transformer}
  english_lstm:
    says: With a free readout, an LSTM from English beats its own weights shuffled
    all: {<<: *free, encoder: lstm}
  nesting_lstm:
    says: With a free readout, an LSTM from nesting dependency beats its own weights shuffled
    all: {<<: *free, better: nesting_dependency, than: shuffled/nesting_dependency, encoder: lstm}

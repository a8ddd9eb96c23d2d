format_version: 1
title: The search for a better language, confirmed on new seeds and test data
question: >
  Does the search's winner beat nested brackets and the controls, at equal pretraining compute?
preset: tiny
seeds: [10, 11, 12, 13, 14]

sources:
  markov_topics:
  nesting: zipf_nesting_dependency
shuffle: []
targets:
  ptb:
  wikitext: {data: wikitext, batch_size: 16}  # a line is a whole paragraph
  spanish: {data: spanish, tokenization: moses, language: es}

claims:
  beats_nesting:
    says: markov_topics beats nested brackets on every target
    all: {better: markov_topics, than: nesting}
  beats_controls:
    says: It beats frozen random weights on every target, with or without a final norm that trains
    all: {better: markov_topics, than: [random, random_norm]}

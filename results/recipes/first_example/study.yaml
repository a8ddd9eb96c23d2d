format_version: 1
title: The README's first example
question: Does markov_topics beat its own weights shuffled, at the preset tiny?
preset: tiny
seeds: 1
sources: markov_topics
targets: ptb
controls: [shuffled]

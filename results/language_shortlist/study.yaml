format_version: 1
extends: ../language_search/study.yaml
title: The search for a better language, second round
question: The best two of the first round, and the language to beat, under two more seeds.
seeds: [1, 2]
only: [markov+topics, topics, nesting]

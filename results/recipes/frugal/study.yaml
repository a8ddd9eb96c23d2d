format_version: 1
title: The paper's Transformer on the whole Penn Treebank, after cheap pretraining
question: Does a better recipe reach the paper's perplexity, and how much of that is the language?
preset: frugal
seeds: 1
sources:
  nesting_dependency: zipf_nesting_dependency
  flat_dependency: zipf_flat_dependency
targets: ptb
shuffle: []

format_version: 1
title: The quickstart, from three made-up languages to English
question: Does a frozen Transformer that has only seen made-up brackets help to model English?
preset: tiny
seeds: 1

sources: [zipf_nesting_dependency, zipf_flat_dependency, zipf]
targets:
  python_docs: {data: python_docs.txt, vocab_size: 1000, max_steps: 400}
pretrain: {vocab_size: 200, max_steps: 600}
shuffle: zipf_nesting_dependency
readout: true

claims:
  helps:
    says: Nested brackets beat random weights
    all: {better: zipf_nesting_dependency, than: random}
  structure:
    says: They beat the controls that need no structure too
    all: {better: zipf_nesting_dependency, than: [shuffled/zipf_nesting_dependency, random_norm]}

format_version: 1
title: The search for a cheap recipe at the paper's size
question: Which rates take a frozen 3 × 300 Transformer furthest on the Penn Treebank in a few epochs?
preset: small
seeds: 1
split: validation
controls: false
sources:
  nesting_dependency: zipf_nesting_dependency
encoders:
  transformer: {num_hidden_layers: 3, hidden_size: 300}
pretrain: {vocab_size: 1000, max_steps: 2000, learning_rate: 2e-3}
transfer: {num_train_epochs: 2, dropout: 0}
targets:
  rate_5e-3: {data: ptb, learning_rate: 5e-3}
  rate_1.5e-2: {data: ptb, learning_rate: 1.5e-2}
  longer: {data: ptb, learning_rate: 5e-3, num_train_epochs: 4}
  longer_with_decay: {data: ptb, learning_rate: 5e-3, num_train_epochs: 4, weight_decay: 0.1}

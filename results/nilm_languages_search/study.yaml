format_version: 1
title: Learning rates for BERT base in other languages
question: >
  Which learning rate suits each arm of the study nilm_languages? Each tries the same four, on one task.
preset: tiny
seeds: [29]  # nilm_languages does not use it
split: validation
train_size: 640

sources: published
encoders:
  bert: bert-base-uncased
  multilingual_bert: {architecture: bert-base-multilingual-cased, controls: false}
  chinese_bert: {architecture: bert-base-chinese, controls: false}
controls: scratch
transfer: {patience: 0, max_steps: 120, eval_steps: 120, learning_rates: [1e-5, 3e-5, 1e-4, 3e-4]}
targets: palindrome

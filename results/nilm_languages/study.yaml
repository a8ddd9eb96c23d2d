format_version: 1
title: Madasu & Srivastava, BERT base in other languages
question: >
  Do multilingual and Chinese BERT beat random weights of BERT base's size, as the English one does? The paper's
  gap is over 30 points at 640 examples. CodeBERT, which its claim also names, is left out.
preset: tiny
seeds: [30, 31, 32, 33, 34]  # no earlier study used these
train_size: 640

sources: published
encoders:
  bert: bert-base-uncased
  multilingual_bert: {architecture: bert-base-multilingual-cased, controls: false}  # the paper has the uncased one
  chinese_bert: {architecture: bert-base-chinese, controls: false}
controls: scratch
transfer: {patience: 0, max_steps: 120, eval_steps: 60, learning_rates: [3e-5, 1e-4]}
targets: [palindrome, anagram, tautonym]
averages:
  three_tasks: [palindrome, anagram, tautonym]

claims:
  N8_languages:
    says: The gain survives other languages
    all:
      better: {source: published, encoder: [multilingual_bert, chinese_bert]}
      than: {source: scratch, encoder: bert}
      target: three_tasks

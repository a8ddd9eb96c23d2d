format_version: 1
title: Madasu & Srivastava, random-weight models of five sizes
question: Do random weights lose only because the model is too large? This is the paper's Figure 5.
preset: tiny
train_size: [80, 1280]
presets:
  tiny:
    seeds: 3
    only: [pretrained, tiny, mini]
    data: {bert-base-uncased: google/bert_uncased_L-2_H-128_A-2}
  small:
    train_size: [80, 320, 1280, 5120]
  paper:
    seeds: 10
    train_size: [10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5120, 6000, 7000, 8000, 9000, 10000]

sources: published
encoders:
  pretrained: {architecture: bert-base-uncased, controls: false}
  tiny: {architecture: bert-base-uncased, model_size: tiny}
  mini: {architecture: bert-base-uncased, model_size: mini}
  small: {architecture: bert-base-uncased, model_size: small}
  medium: {architecture: bert-base-uncased, model_size: medium}
  base: {architecture: bert-base-uncased, model_size: base}
targets: [palindrome, anagram, isogram, tautonym, mean, median]
averages:
  six_tasks: [palindrome, anagram, isogram, tautonym, mean, median]
controls: scratch

claims:
  N5:
    says: Mid-sized random-weight models are the best of their kind, and lose to pretrained ones
    all:
      - better: {encoder: small}  # the middle one of the five
        than: {encoder: [tiny, base]}
        source: scratch
        target: six_tasks
        metric: area
      - better: {source: published, encoder: pretrained}
        than: {source: scratch, encoder: [mini, small, medium]}
        target: six_tasks
        metric: area

format_version: 1
title: Madasu & Srivastava, what the pretraining text must have
question: >
  Does the gain survive other domains, word orders and languages, and text with no meaning? These
  are the paper's Tables 2 to 5.
preset: tiny
train_size: 1280
presets:
  tiny:
    seeds: 3
    only: bert
    encoders: {bert: {model_size: tiny}}
  small:
    train_size: [80, 320, 1280, 5120]
    only: [bert, multilingual_bert, chinese_bert, codebert]
    encoders: {bert: {model_size: tiny}}
  paper:
    seeds: 10
    train_size: [10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5120, 6000, 7000, 8000, 9000, 10000]

sources:
  snli: snli
  snli_sorted: {source: snli, perturb: sort}
  snli_shuffled: {source: snli, perturb: shuffle}
  reviews: amazon_reviews
  reviews_sorted: {source: amazon_reviews, perturb: sort}
  reviews_shuffled: {source: amazon_reviews, perturb: shuffle}
  stories: roc_stories
  zipf_salad: {source: amazon_reviews, perturb: zipf_salad}
  uniform_salad: {source: amazon_reviews, perturb: uniform_salad}
  three_letters: {source: amazon_reviews, perturb: three_letter}
  published: {encoders: [multilingual_bert, chinese_bert, codebert, multilingual_deberta]}
encoders:
  bert: {architecture: bert-base-uncased}
  deberta: microsoft/deberta-base
  multilingual_bert: {architecture: bert-base-multilingual-uncased, sources: published}
  chinese_bert: {architecture: bert-base-chinese, sources: published}
  codebert: {architecture: microsoft/codebert-base, sources: published}
  multilingual_deberta: {architecture: microsoft/mdeberta-v3-base, sources: published}
targets: [palindrome, anagram, isogram, tautonym, mean, median]
averages:
  six_tasks: [palindrome, anagram, isogram, tautonym, mean, median]
controls: scratch

claims:
  N6:
    says: The gain holds across text domains
    all: &gain
      better: [snli, reviews, stories]
      than: scratch
      encoder: bert
      target: six_tasks
      metric: area
  N7:
    says: It survives sorting or shuffling words
    all: {<<: *gain, better: [snli_sorted, snli_shuffled, reviews_sorted, reviews_shuffled]}
  N8:
    says: It survives other languages and code
    all: {<<: *gain, better: published, encoder: [multilingual_bert, chinese_bert, codebert]}
  N9:
    says: It survives Zipf and uniform word salad, and vanishes with three-letter words
    all:
      - {<<: *gain, better: [zipf_salad, uniform_salad]}
      - {<<: *gain, better: scratch, than: three_letters, margin: -0.03}

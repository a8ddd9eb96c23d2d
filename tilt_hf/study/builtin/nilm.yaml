format_version: 1
title: Madasu & Srivastava, pretrained and random weights on the 19 NILM tasks
question: >
  Does pretraining on text help with tasks that need no language? These are the paper's Figures 2,
  3, 4, 6 and 7 and its Table 6, and the hard twins of eight tasks.
preset: tiny
train_size: [40, 320, 1280]
presets:
  tiny:
    seeds: 3
    only: [bert, elmo]
    data: {bert-base-uncased: google/bert_uncased_L-2_H-128_A-2}
    encoders: {elmo: {hidden_size: 32, targets: [palindrome, anagram, isogram, tautonym, mean, median]}}
  small:
    train_size: [80, 320, 1280, 5120, 10000]
    only: [bert, elmo]
    data: {bert-base-uncased: google/bert_uncased_L-2_H-128_A-2}
    encoders: {elmo: {hidden_size: 64}}
  paper:
    seeds: 10
    train_size: [10, 20, 40, 80, 160, 320, 640, 1280, 2560, 5120, 6000, 7000, 8000, 9000, 10000]

# This study pretrains its own ELMo. To use AllenNLP's weights instead, see docs/study_files.md.
sources:
  published:
  english: {source: wikipedia_en, encoders: elmo}
encoders:
  bert: bert-base-uncased
  bert_large: bert-large-uncased
  deberta: microsoft/deberta-base
  elmo: {architecture: elmo}
targets:
  odd:
  even:
  odd_even:
  decimal_operation:
  decimal_word_operation:
  mean:
  median:
  mode:
  regex_012:
  regex_abcde:
  palindrome:
  anagram:
  isogram:
  tautonym:
  length:
  unique_count:
  parity:
  vowels:
  max_frequent:
  regex_012_hard: &hard {train_size: 1280, encoders: bert}
  regex_abcde_hard: *hard
  palindrome_hard: *hard
  anagram_hard: *hard
  isogram_hard: *hard
  tautonym_hard: *hard
  parity_hard: *hard
  vowels_hard: *hard
averages:
  six_tasks: [palindrome, anagram, isogram, tautonym, mean, median]
controls: scratch

claims:
  N1:
    says: Pretrained models beat random-weight ones, and need fewer examples, on most tasks
    most:
      better: published
      than: scratch
      encoder: bert
      metric: area
      target:
        [odd, even, odd_even, decimal_operation, decimal_word_operation, mean, median, mode,
         regex_012, regex_abcde, palindrome, anagram, isogram, tautonym, length, unique_count,
         parity, vowels, max_frequent]
  N2:
    says: Random-weight models fail at palindrome and anagram, gaining under ten points by 10,000 examples
    all:  # the accuracy at the smallest training size stands in for chance
      equivalent: {size: 10000}
      to: {size: smallest}
      margin: 0.1
      source: scratch
      encoder: bert
      target: [palindrome, anagram]
  N3:
    says: On easy tasks, random weights can win when data is scarce
    any:
      better: scratch
      than: published
      encoder: bert
      target: [mode, vowels, length, parity, max_frequent]
      size: [40, 80, 160, 320]
  N4:
    says: Transformers beat ELMo
    all:
      better: {source: published, encoder: bert}
      than: {source: english, encoder: elmo}
      target: six_tasks
      metric: area

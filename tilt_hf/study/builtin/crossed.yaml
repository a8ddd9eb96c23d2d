format_version: 1
title: The two papers crossed, frozen and fully tuned
question: >
  One paper finds that Zipf pretraining hurts, and the other that it helps. The first freezes the
  body under new embeddings, and the second tunes everything. Is it the source, the target or the
  protocol that decides?
preset: tiny
train_size: 1280
presets:
  tiny: {seeds: 3}

sources:
  nesting_dependency: {source: zipf_nesting_dependency, targets: &nilm
    [palindrome_frozen, palindrome_tuned, tautonym_frozen, tautonym_tuned, median_frozen, median_tuned]}
  flat_dependency: {source: zipf_flat_dependency, targets: *nilm}
  zipf: {targets: *nilm}
  zipf_salad: {source: wikipedia_en, perturb: zipf_salad, targets: &english [ptb_frozen, ptb_tuned]}
  uniform_salad: {source: wikipedia_en, perturb: uniform_salad, targets: *english}
  english: {source: wikipedia_en, targets: *english}
targets:
  palindrome_frozen: &frozen {data: palindrome, freeze_encoder: true, fresh_embeddings: true}
  tautonym_frozen: {<<: *frozen, data: tautonym}
  median_frozen: {<<: *frozen, data: median}
  palindrome_tuned: &tuned {data: palindrome, fresh_embeddings: true}
  tautonym_tuned: {<<: *tuned, data: tautonym}
  median_tuned: {<<: *tuned, data: median}
  ptb_frozen: ptb
  ptb_tuned: {data: ptb, freeze_encoder: false}
averages:
  nilm_frozen: [palindrome_frozen, tautonym_frozen, median_frozen]
  nilm_tuned: [palindrome_tuned, tautonym_tuned, median_tuned]
shuffle: [nesting_dependency, zipf_salad]

claims:
  brackets_frozen:
    says: Frozen, nested brackets help with NILM, beyond their controls
    all:
      better: nesting_dependency
      than: [random, random_norm, shuffled/nesting_dependency]
      target: nilm_frozen
  brackets_tuned:
    says: Fully tuned, they help too
    all: {better: nesting_dependency, than: [scratch, shuffled/nesting_dependency], target: nilm_tuned}
  salad_frozen:
    says: Frozen, word salad is worse for English than random weights
    all: {better: random, than: [zipf_salad, uniform_salad], target: ptb_frozen}
  salad_tuned:
    says: Fully tuned, word salad helps with English
    all: {better: [zipf_salad, uniform_salad], than: scratch, target: ptb_tuned}

format_version: 1
extends: impossible
title: Does a language that is easier to learn transfer better?
question: Each order of English is learned, and the frozen model then learns English in its own order, with new embeddings.
controls: false
targets:
  source: {}
  ptb: {trainable: final_norm, max_steps: 300, batch_size: 32, vocab_size: 1000}

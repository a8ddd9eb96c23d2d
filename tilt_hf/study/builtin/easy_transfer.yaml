format_version: 1
extends: impossible
title: Does a language that is easier to learn transfer better?
question: Each order of English is learned, and the frozen model then gets new embeddings for other English.
controls: false
targets:
  source: {}
  wikipedia_en: {task: lm, tokenization: moses, num_documents: null, trainable: final_norm, max_steps: 300}

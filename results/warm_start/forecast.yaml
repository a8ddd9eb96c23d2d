format_version: 1
title: The warm start on six kinds of text
question: With one seed, and the settings that were tuned for a 2 × 128 Llama on Wikipedia, what does it gain on other text?
seeds: [1]
transfer: {tokenizer: bpe, freeze_encoder: false, optimizer: muon, patience: 0, max_steps: 977, eval_steps: 977}
sources: [published]
encoders:
  warm:
    architecture: lessons
    controls: false
    transfer: {embedding_init: source}
  scratch:
    architecture: ./llama
    sources: []
    controls: scratch
    transfer: {embedding_std: 0.05, initializer_range: 0.04, learning_rate: 8e-3}
targets:
  python_code: &text {task: lm, data: python_code, train_tokens: 2000000, num_examples: 25}
  novels_es: {task: lm, data: novels_es}
  news: {task: lm, data: news}
  film_reviews: {task: lm, data: film_reviews}
  c_headers: {<<: *text, data: c_headers}
  wikipedia_ja: {task: lm, data: wikipedia_ja}

format_version: 1
title: A larger grown model
question: With one seed, does a 6 × 384 Llama gain too? Both arms have the 4 × 256 model's settings, scaled by the width.
seeds: [1]
transfer: {tokenizer: bpe, freeze_encoder: false, patience: 0, count_cache: true, num_examples: 25}
sources: [copying]
encoders:
  warm:
    architecture: ./llama
    controls: false
    transfer: {grow_into: ./llama_384, embedding_init: source}
  scratch:
    architecture: ./llama_384
    sources: []
    controls: scratch
    transfer: {optimizer: muon, learning_rate: 3.3e-3, embedding_std: 0.029, initializer_range: 0.023}
targets:
  text: {task: lm, data: wikipedia_en_large, train_tokens: 1000000}

format_version: 1
title: The grown model under AdamW
question: Does that 4 × 256 Llama keep its gain when both arms train under plain AdamW?
seeds: [1, 2, 3]
transfer: {tokenizer: bpe, freeze_encoder: false, patience: 0, count_cache: true, num_examples: 25, optimizer: adamw}
sources: [copying]
encoders:
  warm:
    architecture: ./llama
    controls: false
    transfer: {grow_into: ./llama_256, learning_rate: 2.4e-3, embedding_init: source}
  scratch:
    architecture: ./llama_256
    sources: []
    controls: scratch
    transfer: {learning_rate: 2.4e-3, embedding_std: 0.05}
targets:
  text: {task: lm, data: wikipedia_en_large, train_tokens: 2000000}
  retrieval: {of: text, num_examples: 32}

claims:
  adamw:
    says: The warm start is ahead under AdamW
    all: &claim {better: {source: copying, encoder: warm}, than: {source: scratch, encoder: scratch}, target: text, metric: loss}
  margin:
    says: It is 0.2 nats ahead
    all: {<<: *claim, margin: 0.2}

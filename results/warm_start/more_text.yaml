format_version: 1
title: Scratch with more text
question: How many tokens does scratch need to match the warm start's 2M, of confirmation.yaml?
seeds: [1, 2]
preset: small
pretrain: {mixed_precision: "no"}
transfer: {tokenizer: bpe, freeze_encoder: false, optimizer: muon, initializer_range: 0.04, patience: 0}
sources: [copying]
encoders:
  scratch: {architecture: ./llama, sources: [], controls: scratch, transfer: {embedding_std: 0.05, learning_rate: 8e-3}}
targets:
  text: {task: lm, data: wikipedia_en_large, train_tokens: [3000000, 4000000]}
  retrieval: {of: text}

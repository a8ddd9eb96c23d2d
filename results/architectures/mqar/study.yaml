format_version: 1
title: Two layers of attention on MQAR, at the published size
question: Do two layers of attention reach 99% on multi-query associative recall with 64 tokens, 4 pairs and 8,192 words?
preset: tiny
seeds: [1, 2, 3]  # the recipe was chosen on seed 0
sources: mqar
pretrain:
  optimizer: muon
  learning_rate: 6e-3
  lr_scheduler_type: trapezoid
  warmup_steps: 50
  weight_decay: 0.1
  max_grad_norm: 1
  max_steps: 4000
  eval_steps: 100
  stop_accuracy: 0.995
targets:
  answers: {num_examples: 3000}

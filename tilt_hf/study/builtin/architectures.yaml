format_version: 1
title: What each architecture can learn
question: Which made-up tasks does each architecture learn, does it carry them to longer inputs, and how well does it model real text?
preset: tiny
seeds: 3
encoders: [transformer, lstm]
controls: [scratch]
pretrain:
  match_parameters: true
  batch_size: 32
  dropout: 0
  lr_scheduler_type: trapezoid
  warmup_steps: 50
  weight_decay: 0.1
  max_grad_norm: 1
  eval_steps: 100
  validation_sentences: 500
sources:
  mqar: {vocab_size: 128, lengths: 32, num_kv_pairs: 4, max_steps: 1500, stop_accuracy: 0.99}
  selective_copying: {lengths: 32, num_tokens_to_copy: 6, max_steps: 800, stop_accuracy: 0.99}
  parity_check: {max_steps: 1200, stop_accuracy: 1}
  cycle_navigation: {max_steps: 1200, stop_accuracy: 1}
  dyck: {vocab_size: 16, lengths: 2-20, max_depth: 4, max_steps: 600}
targets:
  recall: &answers
    task: answers
    sources: [mqar, selective_copying]
    num_examples: 500
    sweep: {pretrain.learning_rate: &rates [1e-3, 3e-3, 1e-2, 3e-2]}
  longer recall: {<<: *answers, lengths: 128, num_examples: 300}
  state tracking: {<<: *answers, sources: [parity_check, cycle_navigation]}
  longer state tracking: {<<: *answers, sources: [parity_check, cycle_navigation], lengths: 41-500, num_examples: 300}
  nesting: {<<: *answers, task: pairs, data: source, sources: dyck}
  longer nesting: {<<: *answers, task: pairs, sources: dyck, lengths: 24-60}
  real text:
    data: ptb
    sources: []
    freeze_encoder: false
    max_steps: 600
    sweep: {learning_rate: *rates}
presets:
  small:
    encoders: [transformer, lstm, mamba]
    pretrain: {batch_size: 64, eval_steps: 250}
    sources:
      mqar: {vocab_size: 8192, lengths: 64, max_steps: 10000}
      noisy_recall: {max_steps: 3000, stop_accuracy: 0.99}
      selective_copying: {lengths: 256, num_tokens_to_copy: 16, max_steps: 3000}
      parity_check: {max_steps: 5000}
      cycle_navigation: {max_steps: 5000}
      modular_arithmetic: {max_steps: 10000, stop_accuracy: 1}
      dyck: {max_steps: 2000}
    targets:
      recall: {sources: &recall [mqar, noisy_recall, selective_copying]}
      longer recall: {sources: *recall, lengths: 512}
      state tracking: {sources: &state [parity_check, cycle_navigation, modular_arithmetic]}
      longer state tracking: {sources: *state}
      real text: {max_steps: 4000}
report:
  labels:
    transformer: Transformer
    lstm: LSTM
    longer recall: recall, longer
    longer state tracking: state tracking, longer
    longer nesting: nesting, longer

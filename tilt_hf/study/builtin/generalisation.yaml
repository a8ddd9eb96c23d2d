format_version: 1
title: Brackets beyond the trained length and depth
question: Does a model that has seen short, shallow brackets notice mistakes in longer and deeper ones?
preset: tiny
pretrain: {vocab_size: 16, lengths: 2-20, max_steps: 800, batch_size: 32, eval_steps: 200, learning_rate: 1e-2, validation_sentences: 500}
encoders: [transformer, lstm]
sources:
  dyck: {max_depth: 4}
  cross_serial: {}
targets:
  trained: {task: pairs, data: source}
  longer: {task: pairs, lengths: 2-60}
  deeper: {task: pairs, max_depth: 10, open_probability: 0.75, sources: dyck}
claims:
  dyck: {says: On longer Dyck sentences the LSTM is ahead, all: {better: {encoder: lstm}, than: {encoder: transformer}, source: dyck, target: longer}}
  cross_serial: {says: On cross-serial brackets as trained the Transformer is ahead, all: {better: {encoder: transformer}, than: {encoder: lstm}, source: cross_serial, target: trained}}

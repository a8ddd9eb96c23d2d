format_version: 1
title: Word orders, for two encoders
question: Do an LSTM and a Transformer learn the same trees equally well in every word order (White and Cotterell 2021)?
preset: tiny
paired: true  # under one seed, every word order is generated from the same parse trees
pretrain: {max_steps: 400, batch_size: 32, eval_steps: 100, validation_sentences: 500}
encoders: {transformer: {learning_rate: 3e-3}, lstm: {learning_rate: 3e-2}}
# These eight word orders are balanced: any two switches take each combination of values twice.
# To run all 64 orders, give "??????".
sources:
  word_order: {switches: ["000000", "001011", "010101", "011110", "100110", "101101", "110011", "111000"]}
claims:
  lstm:
    says: The LSTM is indifferent to order, within 1% of its loss
    all: &same {equivalent: "000000", to: ["001011", "010101", "011110", "100110", "101101", "110011", "111000"], margin: 1%, encoder: lstm}
  transformer:
    says: So is the Transformer
    all: {<<: *same, encoder: transformer}

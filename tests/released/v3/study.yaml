format_version: 1
preset: tiny
seeds: 2
sources:
  text: {source: source.txt}
  zipf: {vocab_size: 10}
targets:
  lm: {data: text.txt, sweep: {learning_rate: [1e-3, 1e-2]}}
  table: {task: classify, data: table.csv}
shuffle: text
controls: [shuffled, random]
pretrain: {hidden_size: 8, num_hidden_layers: 1, validation_sentences: 3}
transfer: {batch_size: 4}
max_steps: 2
claims:
  text_helps:
    all: {better: text, than: random, target: lm}

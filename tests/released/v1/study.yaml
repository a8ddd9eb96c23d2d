format_version: 1
preset: tiny
seeds: 2
sources: {brackets: {source: dyck, max_depth: 2}, text: {source: table.csv, min_length: 1, tokenization: given}}
targets: {lm: {data: text.txt}}
controls: random
pretrain: {hidden_size: 8, num_hidden_layers: 1, vocab_size: 10, validation_sentences: 9}
transfer: {batch_size: 4}
max_steps: 2
claims:
  same: {all: {equivalent: brackets, to: random, margin: 50%}}

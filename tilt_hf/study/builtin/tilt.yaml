format_version: 1
title: Ri & Tsuruoka, from artificial languages to English
question: >
  What does a frozen encoder bring to English from a made-up language? These are the paper's
  Figures 2, 3 and 4, with two more controls.
preset: tiny
presets:
  tiny: {seeds: 3}
  paper: {transfers: 3}

sources:
  nesting_dependency: zipf_nesting_dependency
  flat_dependency: zipf_flat_dependency
  nesting_parenthesis: zipf_nesting_parenthesis
  flat_parenthesis: zipf_flat_parenthesis
  log_linear:
  zipf:
  uniform:
  english: wikipedia_en
  spanish: {source: wikipedia_es, language: es}
  japanese: wikipedia_ja
encoders: [transformer, lstm]
targets:
  ptb:
  parsing: {data: ud_en_ewt, encoders: transformer}
  causal_probe: {task: probe, objective: clm}
  masked_probe: {task: probe, objective: mlm, encoders: transformer}
shuffle: nesting_dependency
readout: true

# The paper gives no margins, so we chose them: 2% of the perplexity, and one point of LAS.
claims:
  T1:
    says: A frozen Transformer transfers better than a frozen LSTM, for every source
    all: {better: {encoder: transformer}, than: {encoder: lstm}, target: ptb}
  T2:
    says: Natural languages beat artificial ones, and differ little among themselves
    all:
      - better: [english, spanish, japanese]
        than:
          [nesting_dependency, flat_dependency, nesting_parenthesis, flat_parenthesis,
           log_linear, zipf, uniform]
        target: ptb
      - {equivalent: english, to: [spanish, japanese], margin: 2%, target: ptb}
      - {equivalent: spanish, to: japanese, margin: 2%, target: ptb}
  T3:
    says: Uniform and Zipf are worse than random weights
    all: {better: random, than: [uniform, zipf], target: ptb}
  T4:
    says: Log-linear beats random weights in language modelling
    all: {better: log_linear, than: random, target: ptb}
  T5:
    says: Among parenthesis languages, nesting has no consistent advantage
    any: {better: flat_parenthesis, than: nesting_parenthesis, margin: -2%, target: ptb}
  T6:
    says: Nesting dependency beats flat dependency, and is the best artificial language
    all:
      better: nesting_dependency
      than: [flat_dependency, nesting_parenthesis, flat_parenthesis, log_linear, zipf, uniform]
      target: ptb
  T7:
    says: In parsing, unstructured languages are no better than random weights
    all: {better: random, than: [uniform, zipf, log_linear], margin: -0.01, target: parsing}
  T8:
    says: In parsing, dependency beats random and parenthesis, and nesting beats flat
    all:
      - {better: nesting_dependency, than: [random, nesting_parenthesis], target: parsing}
      - {better: flat_dependency, than: [random, flat_parenthesis], target: parsing}
      - {better: nesting_dependency, than: flat_dependency, target: parsing}
      - {better: nesting_parenthesis, than: flat_parenthesis, target: parsing}
  T9:
    says: Uniform and Zipf keep less context than random weights, and log-linear more than they do
    all:
      - better: [random, log_linear]
        than: [uniform, zipf]
        target: causal_probe
        offsets: [-9, -4, -3, -2, -1]
      - better: [random, log_linear]
        than: [uniform, zipf]
        target: masked_probe
        offsets: [-6, -3, -2, -1, 1, 2, 3, 6]
  T10:
    says: With MLM, nesting encoders keep offsets -2 to 2 better than flat ones
    all:
      - &near
        better: nesting_dependency
        than: flat_dependency
        target: masked_probe
        offsets: [-2, -1, 0, 1, 2]
      - {<<: *near, better: nesting_parenthesis, than: flat_parenthesis}

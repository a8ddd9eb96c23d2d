format_version: 1
extends: tilt
question: >
  What does a frozen encoder bring to English from a made-up language? The natural sources are
  samples: 444 articles of English Wikipedia, 188 of Japanese Wikipedia, and seven Spanish novels.
readout: false  # the study gains splits the gain
shuffle: []  # and has the shuffled arms

site_name: tilt_hf
site_description: Pretrain a model on a made-up language, and measure what transfers.
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk
strict: true
validation: {links: {anchors: warn, unrecognized_links: warn}, nav: {omitted_files: warn}}
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, examples, results, tilt_hf]

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.escapeall
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            show_overloads: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: {warnings: false}

nav:
  - Start: README.md
  - Tutorials:
      - Your own language: docs/own.md
      - Test your own layer: docs/layers.md
      - A warm start: docs/warm_start.md
      - What can a model learn?: docs/learnability.md
      - Examples: examples/README.md
  - How to:
      - Bring your data: docs/data.md
      - Use your own datasets, models and callbacks: docs/python.md
      - Pretrain: docs/pretraining.md
      - Transfer: docs/transfer.md
      - Train on text, and score: docs/text.md
      - Classify, and run NILM: docs/nilm.md
      - Run a study: docs/studies.md
      - Push and pull: docs/hub.md
      - Use GPUs: docs/scale.md
  - Reference:
      - Glossary: docs/glossary.md
      - Python: api.md
      - Settings: docs/settings.md
      - Languages: docs/languages.md
      - Gallery: docs/gallery.md
      - Curricula: docs/curricula.md
      - Models: docs/models.md
      - Study files: docs/study_files.md
      - Run folders: docs/runs.md
      - Files and limits: docs/files.md
      - Architecture: docs/architecture.md
      - Changelog: CHANGELOG.md
  - Results:
      - Summary: docs/results.md
      - What a gain is made of: results/structure/README.md
      - Languages and recipes: results/recipes/README.md
      - The first paper: results/first_paper/README.md
      - The second paper: results/second_paper/README.md
      - The warm start: results/warm_start/README.md
      - Architectures: results/architectures/README.md
      - Learnability: results/learnability/README.md
      - Checks: results/checks/README.md
      - Speed: docs/speed.md
      - Departures from the papers: docs/departures.md
      - Model cards: model_cards/README.md
not_in_nav: /model_cards/*-*.md

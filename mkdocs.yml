site_name: bayesclick
site_description: Bayesian click models, which turn biased clicks into relevance with intervals.
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built pages open straight from the disk
hooks: [docs/tools/site.py]
watch: [README.md, CHANGELOG.md, bayesclick, inference, models]

extra_css: [docs/site.css]
theme:
  name: material
  font: false  # the default fonts are fetched from another site
  palette: {primary: blue grey}
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warnings: false}
            extensions: [docs/tools/docstrings.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Concepts: docs/concepts.md
  - Guides:
      - Choosing a model: docs/choosing.md
      - Judgments every day: docs/updates.md
      - Judging a new ranker: docs/rankers.md
      - Comparing models: docs/workflow.md
      - Simulating clicks: docs/simulation.md
      - Ads: docs/ads.md
      - Your own model: docs/own-model.md
      - Large logs: docs/large-logs.md
  - Reference:
      - Input: docs/input.md
      - Users and sessions: docs/users.md
      - Judgments and weights: docs/output.md
      - The command line: docs/command-line.md
      - The API at a glance: docs/api.md
      - API reference: docs/reference.md
      - Saved files: docs/saved-files.md
      - Changelog: CHANGELOG.md
  - Models:
      - Overview: models/README.md
      - Unified: models/unified.md
      - PBM: models/pbm.md
      - UBM: models/ubm.md
      - Cascade: models/cascade.md
      - DCM: models/dcm.md
      - CCM: models/ccm.md
      - SDBN: models/sdbn.md
      - DBN: models/dbn.md
      - GCM: models/gcm.md
      - MF: models/mf.md
      - CRF: models/crf.md
      - CTR: models/ctr.md
      - Composition: models/composition.md
  - Method and figures:
      - The method: inference/README.md
      - Accuracy: inference/accuracy.md
      - Speed: inference/speed.md
      - Sizing: inference/sizing.md
      - Judging rankers: inference/rankers.md
      - MF, the CRFs and CTR: inference/ads.md
      - Reading logs: inference/reading.md
      - After the fit: inference/workflow.md

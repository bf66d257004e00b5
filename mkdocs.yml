site_name: raggedshard
site_description: Run unmodified JAX functions over mixed-size data, on all devices, with few compiles.
strict: true
use_directory_urls: false  # The built site then opens from disk.
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, raggedshard]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: examples/*
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # Those of `**options`.
            docstring_section_style: list
            filters: ["!^_", "!^tree_(un)?flatten"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            line_length: 80

nav:
  - Home: index.md
  - tutorial.md
  - sharp-edges.md
  - Guides:
      - mapping.md
      - training.md
      - generation.md
      - feeding.md
      - sharding.md
      - flax.md
      - ragged.md
      - nesting.md
      - science.md
      - trees.md
      - transformations.md
      - progress.md
      - parallel.md
  - How it runs:
      - masking.md
      - packing.md
      - accelerators.md
      - benchmarks.md
  - Reference:
      - api.md
      - reference/operations.md
      - reference/formats.md
      - reference/limits.md
  - Project:
      - changelog.md
      - contributing.md
      - architecture.md

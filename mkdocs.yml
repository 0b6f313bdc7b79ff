site_name: torchcaps
site_description: Capsule networks for PyTorch
strict: true

theme:
  name: material
  font: false  # The default fonts come from the network.
  features: [content.code.copy, navigation.sections, navigation.footer]

extra_css: [style.css]

nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Choosing a model: choosing.md
  - Data:
      - Sources of data: data.md
      - Images: images.md
      - Recordings: recordings.md
      - Volumes: volumes.md
  - Guides:
      - Training: training.md
      - Evaluating and comparing: evaluation.md
      - Reports: reports.md
      - Layers and extending: extending.md
      - GPUs: gpu.md
      - Export: export.md
  - Reference:
      - Commands: commands.md
      - Models: models.md
      - Recipes: recipes.md
      - API: api.md
  - Background:
      - Results: results.md
      - Performance: performance.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

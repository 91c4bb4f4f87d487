site_name: jaxloupe
site_description: See what a JAX function turns into, and batch thousands of small pytrees.
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: material
  font: false
nav:
  - index.md
  - Start:
      - install.md
      - nnx.md
      - linen.md
  - See it:
      - tracing.md
      - summary.md
      - pictures.md
      - explorer.md
      - gallery.md
  - Slow or large:
      - profile.md
      - compiles.md
      - cost.md
      - memory.md
      - lint.md
  - Wrong:
      - values.md
      - nans.md
      - debugging.md
      - doctests.md
  - Batch:
      - stacking.md
      - groups.md
      - group_rules.md
      - backend.md
  - Reference:
      - api.md
      - rows.md
      - speed.md
      - development.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            filters: ["!^_", "!^tree_(un)?flatten"]

# `mkdocs build --strict` writes the manual to build/site. Neither the build nor the pages use the network.
site_name: dispersive_heads
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a file
exclude_docs: tools/
hooks: [docs/tools/top_pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here:
      - Home: README.md
      - tour.md
      - findings.md
      - glossary.md
  - Guides:
      - trajectories.md
      - ablation.md
      - comparing.md
      - heads.md
      - circuits.md
      - wiring.md
      - controls.md
      - formula.md
      - programs.md
      - formats.md
      - hooks.md
  - Running it:
      - command-line.md
      - report.md
      - architectures.md
      - large-models.md
      - performance.md
  - Reference:
      - api.md
      - reference.md
      - method.md
      - paper.md
  - The project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

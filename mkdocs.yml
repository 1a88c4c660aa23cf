site_name: Rankline
site_description: From an interaction log to a live recommender
site_dir: build/site
exclude_docs: |
  generate.py
  __pycache__/

theme:
  name: material
  # The pages load nothing from other sites.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins: [search]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Data:
          - guides/data.md
          - guides/sources.md
      - Training:
          - guides/training.md
          - guides/retraining.md
          - guides/clicks.md
          - guides/ranking.md
          - guides/text-models.md
          - guides/titles.md
          - guides/tdm.md
          - guides/own-models.md
          - guides/distributed.md
      - Serving:
          - guides/serving.md
          - guides/lists.md
          - guides/live-data.md
          - guides/catalogue.md
          - guides/clients.md
          - guides/console.md
      - Operating:
          - guides/deploying.md
          - guides/cluster.md
          - guides/releases.md
          - guides/experiments.md
          - guides/monitoring.md
          - guides/store.md
          - guides/triton.md
          - guides/gpu.md
          - guides/load-testing.md
          - privacy.md
          - troubleshooting.md
  - Concepts:
      - concepts.md
      - architecture.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/routes.md
      - reference/python.md
      - reference/tables.md
      - reference/kernels.md
      - benchmarks.md

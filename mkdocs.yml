# The manual as a site: `make docs`. It loads nothing from other hosts, and a broken link or anchor fails the build.
site_name: ringspan
site_description: Exact context parallelism for Hugging Face and PyTorch models
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*
  !/site/style.css
extra_css: [site/style.css]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: README.md
  - Start:
      - Tutorial: tutorial.md
      - Choosing: choosing.md
  - Fine-tune:
      - Trainer, TRL, accelerate, DeepSpeed: trainers.md
      - Lightning, verl and others: other-trainers.md
      - Your own training loop: own-loop.md
      - Dynamic context parallelism: dynamic.md
      - RL and generation: rl.md
  - Bring your model:
      - Models: models.md
      - Custom losses, hooks and adapters: custom-code.md
      - Attention masks: masks.md
      - Verifying: verifying.md
  - Scale:
      - Memory: memory.md
      - Tensor, pipeline and expert parallelism: parallelism.md
      - Pretraining: pretraining.md
      - Data: data.md
      - Checkpoints: checkpoints.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - Options and commands: options.md
      - Supported models: supported-models.md
      - Performance: performance.md
      - How it works: how-it-works.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md

theme:
  name: material
  font: false
  icon:
    logo: material/circle-double
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the anchors that GitHub makes

plugins:
  - search:
      separator: '[\s\-,:;!?=\[\]()"`/]+|\.(?!\d)'  # "ringspan.enable" is two words
      pipeline: [trimmer]  # no stop words, or "all-reduce" would lose its "all"
  - mkdocstrings:
      handlers:
        python:
          paths: [plugin, patches]
          options:
            allow_inspection: false  # the sources are read and never imported, so the build needs no torch
            preload_modules: [ringspan, ringspan_patches]
            docstring_options: {returns_multiple_items: false}
            docstring_section_style: list
            filters: ["!^_", "^__(iter|next)__$"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

site_name: fl-lightning
site_description: Learn what a federated learning set-up leaks, and what protecting it costs.
strict: true
hooks: [docs/site_pages.py]
exclude_docs: "*.py"
not_in_nav: examples/*
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn}
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: [docs/reference.py]
            filters: public
            merge_init_into_class: true
            members_order: [__all__, source]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Start: index.md
  - Guides:
      - The hospital engineer: hospital.md
      - The researcher: researcher.md
      - The Lightning user: lightning.md
      - Segmentation: segmentation.md
      - Text: text.md
  - Commands:
      - Training runs: running.md
      - Audits, sweeps and reports: audit.md
      - Finding a recipe: recommend.md
      - Does joining pay?: compare.md
      - Using a model: predict.md
      - Examining a real federation: examine.md
      - Deploying on Flower and NVFlare: deploy.md
  - Reference:
      - Threat models and privacy: privacy.md
      - Defences and algorithms: callbacks.md
      - Attacks: attacks.md
      - Your own data: data.md
      - Your own model and project: own-work.md
      - Writing a callback: extending.md
      - Config keys: keys.md
  - API:
      - fl_lightning: api.md
      - Callbacks: api/callbacks.md
      - Data modules: api/datamodules.md
      - Models: api/models.md
      - Tasks: api/tasks.md
      - Privacy accounting: api/privacy.md
      - Leakage scores: api/leakage.md
      - Recording: api/recording.md
      - Toolkit for callbacks: api/toolkit.md
  - Figures:
      - Results: results.md
      - What the attacks find: attack-results.md
      - Performance: performance.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: CHANGELOG.md

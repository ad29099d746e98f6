# The manual as a site, built by Zensical. `nox -s docs` builds it, and `nox -s docs -- serve` shows it while you write.
site_name: torch-infra
use_directory_urls: false # so that the pages also open from a folder

nav:
  - Why: index.md
  - torch-api-check:
      - torch-api.md
      - torch-api-fix.md
      - torch-api-wheel.md
      - torch-api-results.md
  - checkpoint-scope:
      - fit.md
      - fit-trainer.md
      - checkpoint-scope.md
      - checkpoint-scope-limits.md
      - benchmarks-fit.md
      - benchmarks.md
  - frontend-hooks: frontend-hooks.md
  - torch-test-utils:
      - tutorial.md
      - gates.md
      - torch-compat:
          - torch-compat.md
          - run.md
          - suggest.md
          - ci.md
          - report.md
          - bisect.md
          - gates-command.md
      - isolation.md
      - memory.md
      - processes.md
  - sure-release:
      - sure-release-tutorial.md
      - sure-release.md
      - sure-release-results.md
  - Reference:
      - supported-torch.md
      - reference/checkpoint_scope.md
      - reference/frontend_hooks.md
      - reference/sure_release.md
      - reference/torch_api_check.md
      - reference/torch_test_utils.md
      - compatibility.md
      - versions.md
  - For maintainers:
      - testing.md
      - releasing.md
      - internals/frontend-hooks.md
      - internals/checkpoint-scope.md
      - internals/planner.md
      - internals/torch-api.md
      - internals/torch-compat.md
      - internals/common.md
      - internals/stored-formats.md

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # The source is read, not imported, so the site builds without torch.
          paths: [packages/*/src]
          options:
            allow_inspection: false
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            extensions: [griffe_sphinx]
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

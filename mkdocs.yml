# The manual as a site. `make site` builds it into site/.
site_name: minipallas
site_description: JAX Pallas kernels for CPU, TPU and GPU
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/hooks.py

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's own fonts would come from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
extra_css:
  - style.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Learn:
      - Quickstart: quickstart.md
      - Tutorial: tutorial.md
      - Tables, aliases and copies: language.md
      - Gallery: gallery.md
      - Debugging: debugging.md
      - Glossary: glossary.md
  - Switch:
      - From upstream Pallas: migrating.md
      - Keep your Triton kernels: triton-users.md
      - Between TPU and GPU: porting.md
      - SparseCore and Mosaic GPU: sparse-core.md
  - Train and tune:
      - Gradients: gradients.md
      - Training a model: training.md
      - Many devices: devices.md
      - Cost and tuning: tuning.md
  - Test without a chip:
      - Checked mode: checked.md
      - Simulators: simulators.md
      - PTX on the CPU: ptx.md
  - Targets:
      - CPU and performance: performance.md
      - TPU: tpu.md
      - GPU: triton.md
      - GPU compilers: gpu-compilers.md
  - Reference:
      - API: api.md
      - Commands: commands.md
      - Errors: errors.md
      - Semantics: semantics.md
      - Compatibility: compatibility.md
      - Ops and dtypes: matrix.md
      - Accuracy: accuracy.md
      - Changelog: CHANGELOG.md
  - Extend:
      - Writing a rule: rules.md
      - Staging a patch: staging.md
      - Architecture: architecture.md
      - Contributing: CONTRIBUTING.md

# Zensical's settings. build.py adds the API reference to the navigation.
site_name: mechrl
docs_dir: pages
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - Home: README.md
  - Start:
      - docs/tutorials/probing.md
      - docs/tutorials/circuits.md
      - docs/tutorials/steering.md
      - docs/tutorials/teams.md
      - docs/choosing.md
      - docs/report.md
      - docs/cli.md
      - docs/limits.md
  - Your agent:
      - docs/agents.md
      - docs/stable-baselines3.md
      - docs/transformers.md
      - docs/teams.md
      - docs/sites-and-edits.md
      - docs/rollouts.md
      - docs/concepts.md
      - docs/maze.md
  - What it represents:
      - docs/probes.md
      - docs/probe-estimators.md
      - docs/representations.md
      - docs/sae.md
      - docs/sae-training.md
  - How it computes:
      - docs/patching.md
      - docs/circuits.md
      - docs/tracing.md
      - docs/compression.md
      - docs/steering.md
      - docs/lasting-edits.md
  - Why it acts:
      - docs/saliency.md
      - docs/relevance.md
      - docs/memory.md
      - docs/faithfulness.md
      - docs/counterfactuals.md
      - docs/shapley.md
      - docs/shapley-explainers.md
      - docs/credit.md
  - During training:
      - docs/monitor.md
      - docs/selftalk.md
      - docs/world-models.md
      - docs/priority-sampling.md
      - docs/experience-sharing.md
      - docs/curriculum.md
  - At scale:
      - docs/clusters.md
      - docs/devices.md
      - docs/performance.md
  - Studies:
      - probes/README.md
      - patching/README.md
      - sae/README.md
  - The project:
      - docs/architecture.md
      - CHANGELOG.md

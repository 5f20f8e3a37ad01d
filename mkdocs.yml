site_name: jaxboot
nav:
  - index.md
  - resampling.md
  - experiments.md
  - intervals.md
  - metropolis.md
  - bandits.md
  - coming-from.md
  - scaling.md
  - devices.md
  - extending.md
  - performance.md
  - api.md
  - architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # A subclass of Tree is a dataclass with no decorator for the parser to see.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

site_name: jaxboot
nav: [index.md, resampling.md, metropolis.md, bandits.md, scaling.md, performance.md, api.md, architecture.md]
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

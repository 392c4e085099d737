site_name: jaxreg
docs_dir: ../docs
site_dir: ../build/site
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              # A model's arguments are dataclass fields, some of them inherited. A test checks them instead.
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - index.md
  - Tutorials:
      - tutorials/report.md
      - tutorials/curves.md
      - tutorials/research.md
  - Guides:
      - models.md
      - objectives.md
      - cross-validation.md
      - switching.md
      - inference.md
      - additive.md
      - data.md
      - formulas.md
      - plots.md
      - saving.md
      - solvers.md
      - gradients.md
      - devices.md
      - benchmarks.md
      - extending.md
  - Reference:
      - reference/verbs.md
      - reference/models.md
      - reference/results.md
      - reference/families.md
      - reference/solvers.md
      - reference/data.md
      - reference/extras.md

site_name: herdjax
site_description: A few weighted points that stand in for a distribution, in JAX
strict: true
use_directory_urls: false  # so that the pages also open from a folder, with no server
exclude_docs: tools/
hooks: [docs/tools/root_pages.py]
watch: [herdjax, README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default ones come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow, toc.integrate]
  palette: {primary: blue grey, accent: blue}
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}

nav:
  - Home: index.md
  - choosing.md
  - mathematics.md
  - In a JAX pipeline:
      - cubature.md
      - quadrature.md
      - kernels-and-measures.md
      - differentiation.md
      - scaling.md
  - Too many rows:
      - compression.md
      - decisions.md
      - streaming.md
  - An expensive function:
      - integration.md
      - inputs.md
      - study.md
      - running.md
      - evidence.md
  - Reference:
      - Overview: reference/index.md
      - reference/expectations.md
      - reference/points.md
      - reference/compression.md
      - reference/studies.md
      - reference/evidence.md
      - reference/measures.md
      - reference/kernels.md
      - reference/plot.md
      - reference/data.md
      - reference/jax.md
      - reference/files.md
      - reference/methods.md
  - The project:
      - benchmarks.md
      - architecture.md
      - CHANGELOG.md

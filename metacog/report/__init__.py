"""Everything that is derived from finished jobs: CSV files, tables, figures and the page."""

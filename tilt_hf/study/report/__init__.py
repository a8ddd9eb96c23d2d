"""This package builds a study's report, and writes it as HTML, Markdown, LaTeX and CSV."""

"""Sphinx's configuration. `make docs` builds the site, which loads nothing from another host."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any

import jupytext
from docutils import nodes
from latex2mathml.converter import convert
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.util.inspect import signature, stringify_signature
from sphinx.writers.html5 import HTML5Translator

from metacog import Task

project = html_title = "metacog"
release = metadata.version("metacog")
copyright = "The metacog contributors"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = html_use_index = html_domain_indices = False
copybutton_exclude = ".linenos, .gp, .go"


def render_math(translator: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    """Write a formula as MathML, which browsers display without a script."""
    if isinstance(node, nodes.math):
        translator.body.append(convert(node.astext()))
    else:
        translator.body.append(f'<div class="math">{convert(node.astext(), display="block")}</div>')
    raise nodes.SkipNode


def convert_to_notebook(markdown: str) -> NotebookNode:
    """A Python notebook in which a block that names a file writes it, and a shell block runs in a shell."""
    text = re.sub(r"```\w+\n# (\S+\.\w+)\n", r"```python\n%%writefile \1\n", markdown)
    text = text.replace("```sh\n", "```python\n%%sh\n")
    text = re.sub(r"\[([^]]+)]\([^)]+\)", r"\1", text)  # a downloaded notebook has no pages to link to
    notebook = jupytext.reads(text, "md")
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    return notebook


def write_notebook(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Write a tutorial's notebook, and link to it below the title in `source[0]`."""
    if not page_name.startswith("tutorials/"):
        return
    path = Path(app.outdir, f"{page_name}.ipynb")
    path.parent.mkdir(parents=True, exist_ok=True)
    jupytext.write(convert_to_notebook(source[0]), path)
    source[0] = source[0].replace("\n", f'\n\n<a href="{path.name}" download>Download as a notebook</a>\n', 1)


def format_constructor(_app: Sphinx, kind: str, _name: str, member: Any, *_: Any) -> tuple[str, None] | None:
    """A task's signature, from `__init__` and not its metaclass, with each default as a Python expression."""
    if kind != "class" or not issubclass(member, Task):
        return None
    text = stringify_signature(signature(member.__init__, bound_method=True), False, False)
    text = re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text.replace("functools.", ""))
    return re.sub(r"<[\w.]*\.(\w+) object>", r"\1()", text), None


def join_intervals(_app: Sphinx, _page_name: str, source: list[str]) -> None:
    """Keep a mean and its margin on one line."""
    source[0] = source[0].replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (render_math, None), (render_math, None))
    app.connect("source-read", write_notebook)
    app.connect("source-read", join_intervals)
    app.connect("autodoc-process-signature", format_constructor)

"""The manual's Python examples run as they stand, and its links have targets."""

import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from metacog.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def find_code_blocks(page):
    """Each block's language, the file name in its first line if there is one, and its code."""
    return re.findall(r"```(\w+)\n(?:# (\S+\.\w+)\n)?(.*?)```", page.read_text(), re.DOTALL)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text()], ids=get_page_id)
def test_the_examples_run(page, working_directory, monkeypatch):
    """A block that starts with a file's name is saved under it. Commands run only on the tutorial pages.

    Everything runs in this process, which saves each block the import of torch.
    """
    monkeypatch.syspath_prepend(working_directory)
    namespace, executed_count = {"__name__": "__main__"}, 0
    for language, file, code in find_code_blocks(page):
        if file:
            (working_directory / file).write_text(code)
            monkeypatch.delitem(sys.modules, Path(file).stem, raising=False)
            importlib.invalidate_caches()
        elif language == "python":
            exec(code, namespace)
            executed_count += 1
        elif language == "sh" and (page.parent.name == "tutorials" or page.stem == "classifier"):
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("lightning", 0)
                executed_count += 1
    assert executed_count


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=get_page_id)
def test_a_notebook_has_a_cell_for_each_code_block(page):
    notebook = runpy.run_path(ROOT / "docs/conf.py")["convert_to_notebook"](page.read_text())
    expected = [
        (f"%%writefile {file}\n" if file else "%%sh\n" if language == "sh" else "") + code.rstrip()
        for language, file, code in find_code_blocks(page)
    ]
    assert [cell.source for cell in notebook.cells if cell.cell_type == "code"] == expected

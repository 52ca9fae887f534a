"""Every Python block in the manual runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_its_code_runs(page):
    names = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), names)


@every_page
def test_its_links_lead_to_files(page):
    for link in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link

"""Every Python block in the manual runs, and every link leads somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jmcmc as jm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
@pytest.mark.slow
def test_its_code_runs(page):
    names = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), names)


@every_page
def test_its_links_lead_to_files(page):
    for link in re.findall(r"\]\((?!https?:)([^)#\s]+\.\w+)[)#]", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.mark.slow
def test_the_docstring_examples_run():
    files = [path for path in (ROOT / "jmcmc").rglob("*.py") if ">>> " in path.read_text()]
    assert files
    for path in files:
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert not doctest.testmod(module, extraglobs={"jax": jax, "jnp": jnp, "jm": jm}).failed

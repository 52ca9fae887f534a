"""Every public name has a docstring for the reference, and every name that we mention exists."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import jmcmc as jm

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("module", [jm, jm.spins, jm.diagnostics], ids=lambda m: m.__name__)
def test_public_names_have_docstrings(module):
    values = {name: getattr(module, name) for name in module.__all__}
    # A dataclass with none is given its signature, and a constant has its type's.
    bare = [
        name
        for name, value in values.items()
        if not value.__doc__ or (inspect.isclass(value) and value.__doc__.startswith(f"{name}("))
    ]
    assert not bare


def test_names_in_the_manual_and_in_messages_exist():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("jmcmc/**/*.py")]
    missing = [
        (path.name, name)
        for path in paths
        for name in set(re.findall(r"\bjm((?:\.\w+)+)", path.read_text()))
        if functools.reduce(lambda x, part: getattr(x, part, ...), name[1:].split("."), jm) is ...
    ]
    assert not missing

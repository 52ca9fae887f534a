"""The manual as a site: `sphinx-build -W -c docs . build/site`, from the repository's root.

The site has the repository's layout, so the same links work in both. Its menu is the README's
table of pages, and its API reference is whatever `jmcmc.__all__` holds.
"""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import jmcmc

project = html_title = "jmcmc"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_copy_source = add_module_names = False
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_ivar = True
napoleon_attr_annotations = False
toc_object_entries_show_parents = "hide"

# A name goes under the longest of these that begins the name of its source module.
SECTIONS = {
    "jmcmc.run": "Runs",
    "jmcmc.results": "Runs",
    "jmcmc.core.support": "Supports",
    "jmcmc.bridges": "Densities from elsewhere",
    "jmcmc.core.blackbox": "Densities from elsewhere",
    "jmcmc.samplers": "Samplers",
    "jmcmc.core.adapter": "Writing a sampler",
    "jmcmc.core.check": "Writing a sampler",
    "jmcmc.core.sampler": "Writing a sampler",
    "jmcmc.gradients": "Expectations and gradients",
    "jmcmc.markov": "Finite chains",
    "jmcmc.spins": "Spin samplers",
    "jmcmc": "Kernels, targets and errors",
}


def public(module: Any) -> dict[str, Any]:
    """What `module` exports; with no `__all__`, what it defines."""
    own = [n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return {name: getattr(module, name) for name in sorted(names, key=str.swapcase)}


def entry(name: str, value: Any) -> str:
    """The directive that documents one name."""
    if not callable(value):
        is_ours = type(value).__module__.startswith("jmcmc")
        text = f"\n   {' '.join(value.__doc__.split())}" if is_ours else f"   :value: {value}"
        return f".. data:: {name}\n{text}"
    if not inspect.isclass(value):
        return f".. autofunction:: {name}"
    if {jmcmc.Sampler, jmcmc.Adapter} & set(value.__mro__[1:]) or issubclass(
        value, tuple | Exception
    ):
        return f".. autoclass:: {name}"  # Its methods are those of its base.
    # Users make no class whose constructor is only a dataclass's list of fields.
    signature = "()" if value.__dataclass_params__.init else ""
    shown_elsewhere = [base.__name__ for base in value.__mro__[1:] if hasattr(jmcmc, base.__name__)]
    left_out = ", ".join([*shown_elsewhere, "Model", "Frozen"])
    members = ":members:", f":inherited-members: {left_out}", ":special-members: __call__"
    return "\n   ".join([f".. autoclass:: {name}{signature}", *members])


def reference(module: Any) -> Iterator[str]:
    """Markdown for the public names of `module`, and then for its public modules."""
    names = public(module)
    modules = {name: names.pop(name) for name in list(names) if inspect.ismodule(names[name])}
    if module is not jmcmc:
        names = {name: x for name, x in names.items() if getattr(jmcmc, name, None) is not x}
    short = module.__name__.replace("jmcmc", "jm")
    titles = SECTIONS if module is jmcmc else {"": f"`{short}`"}
    sections: dict[str, list[str]] = {title: [] for title in titles.values()}
    for name, value in names.items():
        source = max(filter(getattr(value, "__module__", "").startswith, titles), key=len)
        sections[titles[source]].append(entry(name, value))
    for title, entries in sections.items():
        body = "\n\n".join([f".. currentmodule:: {module.__name__}", *entries])
        yield f"## {title}\n\n```{{eval-rst}}\n{body}\n```"
    for inner in modules.values():
        yield from reference(inner)


def extend_page(app: Any, page: str, source: list[str]) -> None:
    if page == "README":
        rows = re.findall(r"^\| \[.+?\]\((docs/\S+)\.md\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *rows, "CHANGELOG", "```"])
    elif page == "docs/api":
        source[0] = "\n\n".join([source[0], *reference(jmcmc)])


def setup(app: Any) -> None:
    app.connect("source-read", extend_page)

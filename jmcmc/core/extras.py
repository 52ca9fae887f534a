"""Packages that only some features need."""

import importlib.util


def require(module: str, feature: str, install: str) -> None:
    """Raise unless `module` is installed."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{feature} needs {module}, which is not installed. Run: pip install {install}",
            name=module,
        )

"""What jmcmc raises and warns with when a run, not an argument, is at fault."""

from typing import Any


class SamplingError(RuntimeError):
    """The draws are known to be invalid. `result` holds what was drawn."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class SamplingWarning(UserWarning):
    """The draws may not represent the target."""


class StartError(SamplingError, ValueError):
    """Sampling cannot begin at `init`. The argument or the model may be at fault."""


class GradientStartError(StartError):
    """Only the gradient is at fault, and not through NaN in the data."""


class CheckpointError(SamplingError, ValueError):
    """A checkpoint folder cannot be used. Nothing in it has been changed."""

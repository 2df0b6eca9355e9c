"""The error that users see, and optional dependencies."""

import importlib
import math
from types import ModuleType


class CharCNNError(ValueError):
    """A problem with the user's files, options or request; its message is one complete line."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CharCNNError(
            f'this needs the {error.name} package: in the checkout, pip install -e ".[{extra}]"'
        ) from error


def check_range(options: object, names: str, low: float, below: float = math.inf) -> None:
    """Refuse, by its flag, any of the named attributes outside [low, below). None passes."""
    for name in names.split():
        value = getattr(options, name)
        if value is not None and not low <= value < below:
            limit = f" and below {below}" if below < math.inf else ""
            flag = "--" + name.replace("_", "-")
            raise CharCNNError(f"{flag} must be at least {low}{limit}, got {value}")

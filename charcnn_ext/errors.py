"""The error that users see, and optional dependencies."""

import importlib
from types import ModuleType


class CharCNNError(ValueError):
    """A problem with the user's files, options or request; its message is one complete line."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise CharCNNError(
            f'this needs the {error.name} package: pip install "charcnn_ext[{extra}]"'
        ) from error

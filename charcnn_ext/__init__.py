"""Character-aware language models on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from charcnn_ext.inference import load
    from charcnn_ext.nn import FusedCharCNN, FusedHighway, HierarchicalSoftmax
    from charcnn_ext.text import Alphabet
    from charcnn_ext.text.char_ids import char_ids

__all__ = ["Alphabet", "FusedCharCNN", "FusedHighway", "HierarchicalSoftmax", "char_ids", "load"]

_MODULES = {"Alphabet": ".text", "char_ids": ".text.char_ids", "load": ".inference"}


def __getattr__(name: str) -> Any:
    # On first use, so that commands which need no torch do not wait for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, ".nn"), __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

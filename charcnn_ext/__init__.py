"""Character-aware language models on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from charcnn_ext.inference import load
    from charcnn_ext.nn import FusedCharCNN, FusedHighway, HierarchicalSoftmax

__all__ = ["FusedCharCNN", "FusedHighway", "HierarchicalSoftmax", "load"]


def __getattr__(name: str) -> Any:
    # On first use, so that commands which need no torch do not wait for it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".inference" if name == "load" else ".nn", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

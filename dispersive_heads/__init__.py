"""Find the attention heads with which a language model estimates a density in context.

Names load on first use, so importing the package loads neither torch nor TransformerLens.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "Ablation": "lens.ablation",
    "InputError": "errors",
    "cache": "lens.cache",
    "extract": "lens.extract",
    "fit_kernel": "density.fit",
    "head_kernels": "heads.kernels",
    "correlate": "heads.correlation",
    "direct_effects": "heads.activity",
    "evaluate_circuit": "heads.circuit",
    "find_heads": "heads.search",
    "head_activity": "heads.activity",
    "kernel_controls": "heads.controls",
    "weight_kernels": "heads.weights",
    "inpca": "density.inpca",
    "load": "storage",
    "meta_inpca": "density.inpca",
    "save": "storage",
    "sweep": "heads.sweep",
    "load_model": "lens.loading",
    "token_table": "lens.cache",
    "trajectory": "density.samples",
}
_MODULES = {"estimators": "density.estimators", "targets": "density.targets"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

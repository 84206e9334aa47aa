"""Densities on bins: targets, estimators, fits and geometry. Knows no language model."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, submodules=["estimators", "targets"])

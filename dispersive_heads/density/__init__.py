"""Densities on bins: targets, estimators, fits and geometry. Knows no language model."""

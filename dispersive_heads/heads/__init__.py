"""Evidence about attention heads, built on `lens` and `density`."""

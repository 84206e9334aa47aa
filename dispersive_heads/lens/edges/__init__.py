"""Edges of the residual stream: what one part of a model reads of what an earlier one wrote."""

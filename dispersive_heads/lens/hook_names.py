"""The hook points that the analyses use, by the names that both model classes answer to."""

import numpy as np

Layer = int | np.integer

OF_HEADS = tuple(f".attn.hook_{name}" for name in ("q", "k", "v", "attn_scores", "pattern", "z"))
"""How the names end that any analysis of heads may tap."""


def head_outputs(layer: Layer) -> str:
    return f"blocks.{layer}.attn.hook_z"


def values(layer: Layer) -> str:
    return f"blocks.{layer}.attn.hook_v"


def scores(layer: Layer) -> str:
    return f"blocks.{layer}.attn.hook_attn_scores"


def pattern(layer: Layer) -> str:
    return f"blocks.{layer}.attn.hook_pattern"


def attention_output(layer: Layer) -> str:
    return f"blocks.{layer}.hook_attn_out"


def mlp_output(layer: Layer) -> str:
    return f"blocks.{layer}.hook_mlp_out"


def residual_before(layer: Layer) -> str:
    return f"blocks.{layer}.hook_resid_pre"


def residual_after(layer: Layer) -> str:
    return f"blocks.{layer}.hook_resid_post"

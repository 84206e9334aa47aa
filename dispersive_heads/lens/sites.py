"""The hook points that the analyses use, by the names that both model classes answer to."""


def head_outputs(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_z"


def values(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_v"


def pattern(layer: int) -> str:
    return f"blocks.{layer}.attn.hook_pattern"


def attention_output(layer: int) -> str:
    return f"blocks.{layer}.hook_attn_out"


def mlp_output(layer: int) -> str:
    return f"blocks.{layer}.hook_mlp_out"


def residual_after(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"

"""Where TransformerLens's copy of a checkpoint's attention is wrong, or hides the scores, use the checkpoint's own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dispersive_heads.lens.engine.agreement import agree
from dispersive_heads.lens.engine.attention import ordinary_attention
from dispersive_heads.lens.engine.hooks import frozen, replaced, user_hooks_suspended
from dispersive_heads.lens.models.families import family_of
from dispersive_heads.lens.models.takeover import can_take_over, is_fused, own_forward

TRIAL_TOKENS = 16


def before_wrapping(checkpoint: Any) -> None:
    """Falcon-40B's config has a `multi_query` that its model ignores and TransformerLens 3 believes."""
    if getattr(checkpoint.config, "new_decoder_architecture", False):
        checkpoint.config.multi_query = False


def after_wrapping(bridge: Any) -> None:
    """Make the bridge's own forward right, for good."""
    if getattr(bridge.original_model.config, "new_decoder_architecture", False):
        for block in bridge.blocks:
            _split_by_head(block.attn)
    for attn, forward in stand_ins(bridge, [layer for layer in layers_to_mend(bridge) if not delegates(bridge, layer)]):
        vars(attn)["forward"] = forward


@torch.no_grad()
def _split_by_head(attn: Any) -> None:
    """TransformerLens 3 splits Falcon-40B's fused projection as if all the queries came first."""
    fused, parts = attn.qkv.original_component, [each.original_component for each in (attn.q, attn.k, attn.v)]
    groups = parts[1].out_features // attn.config.d_head
    for name, whole in fused.named_parameters():
        pieces = whole.unflatten(0, (groups, -1)).split([part.out_features // groups for part in parts], dim=1)
        for part, piece in zip(parts, pieces, strict=True):
            setattr(part, name, nn.Parameter(piece.flatten(0, 1)))


def delegates(bridge: Any, layer: int) -> bool:
    """Whether the bridge leaves a layer to the checkpoint. It then shows the pattern too late, and no scores."""
    attn = bridge.blocks[layer].attn
    return type(attn).forward.__qualname__ == "AttentionBridge.forward" and "forward" not in vars(attn)


def stand_ins(bridge: Any, layers: list[int]) -> list[tuple[Any, Callable]]:
    """Each layer's `attn`, and a forward for ordinary prompts that runs the checkpoint's own module."""
    family, attns = family_of(type(bridge.original_model).__name__), [bridge.blocks[layer].attn for layer in layers]
    return [(attn, partial(own_forward, attn, family, ordinary_attention)) for attn in attns]


def layers_to_mend(bridge: Any) -> list[int]:
    """Found by giving each layer's input to the bridge's attention, to the checkpoint's, and to the stand-in."""
    family = family_of(type(bridge.original_model).__name__)
    attns = {layer: block._modules["attn"] for layer, block in enumerate(bridge.blocks) if "attn" in block._modules}
    # A fused layer has two copies of its weights, and the bridge's is the one that a user edits.
    layers = [layer for layer, attn in attns.items() if can_take_over(attn, family) and not is_fused(attn)]
    if family.tested or not layers:
        return []
    mended, hiding = [], [layer for layer in layers if delegates(bridge, layer)]

    def compare(layer: int, copied: Callable, stand_in: Callable, *args: Any, **kwargs: Any) -> tuple:
        right, theirs, ours = (
            _tried(each, args, kwargs) for each in (attns[layer].original_component, copied, stand_in)
        )
        if _same(ours, right) and (layer in hiding or not _same(theirs, right)):
            mended.append(layer)
        return right or copied(*args, **kwargs)

    comparing = [
        (attn, partial(compare, layer, attn.forward, stand_in))
        for layer, (attn, stand_in) in zip(layers, stand_ins(bridge, layers), strict=True)
    ]
    modules, weights = [*bridge.modules(), *bridge.original_model.modules()], bridge.embed.W_E
    with user_hooks_suspended(modules), frozen(modules), torch.no_grad(), replaced("forward", comparing):
        tokens = torch.arange(min(TRIAL_TOKENS, bridge.cfg.n_ctx), device=weights.device)[None] % len(weights)
        bridge(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return mended


def _tried(forward: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple | None:
    """None if it fails, as TransformerLens 3's copy of OLMo-2 does in half precision."""
    try:
        return forward(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


def _same(output: tuple | None, right: tuple | None) -> bool:
    return output is not None and right is not None and agree(output[0], right[0])

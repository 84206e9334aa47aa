"""Work that no density depends on, which the fast path leaves out unless a hook could see it.

Only for the tested families, in which attention is known to be all that mixes the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from jaxtyping import Int
from torch import Tensor, nn

from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.hooks import Forwards, intercepted, user_hooked
from dispersive_heads.lens.engine.taps import AtRows, Overwriting, Tap
from dispersive_heads.lens.models.adapter import Adapter, Residual
from dispersive_heads.lens.prompt.tree import Tree


def fixed_attention(
    adapter: Adapter, taps: Sequence[Tap], rows: Int[Tensor, "row"], batch: int
) -> tuple[Forwards, list[Tap]]:
    """A layer whose heads are all overwritten needs no queries, keys or values.

    Returns the forwards that stand in for such layers' attention, and the taps that are still needed.
    """
    overwriting = {name: function for name, function in taps if isinstance(function, Overwriting)}
    if not overwriting or not adapter.is_tested:
        return {}, list(taps)
    tapped = [adapter.hook_point(where) if isinstance(where, str) else where for where, _ in taps]
    forwards, done = {}, set()
    for layer, block in enumerate(adapter.model.blocks):
        if (name := hook_names.head_outputs(layer)) in overwriting:
            parts = set(block.attn.modules())
            if sum(module in parts for module in tapped) == 1 and not user_hooked(parts):
                forwards[block.attn] = _fixed_forward(adapter, layer, overwriting[name].replacement, rows, batch)
                done.add(name)
    return forwards, [tap for tap in taps if tap[0] not in done]


def _fixed_forward(adapter: Adapter, layer: int, replacement: AtRows, rows: Int[Tensor, "row"], batch: int) -> Callable:
    def forward(*args: Any, **kwargs: Any) -> Any:
        # The attention's input, under whichever name, says where this layer runs and in what dtype.
        like = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point())
        z = replacement(rows.to(like.device)).to(like)
        z = z.expand(len(z) if z.ndim else 1, len(rows), adapter.heads, adapter.d_head)
        return adapter.attention_result(layer, z, batch // len(z))

    return forward


@contextmanager
def last_mlps_at_readers(adapter: Adapter, tree: Tree, fixed: Forwards) -> Iterator[None]:
    """After the last attention that is not `fixed`, only the rows that predict need the MLPs."""
    readers = tree.readers.ravel()

    def spread(module: nn.Module, args: tuple, output: Residual) -> Residual:
        everywhere = output.new_zeros(len(output), tree.size, output.shape[-1])
        everywhere[:, readers] = output
        return everywhere

    with ExitStack() as stack:
        for mlp in list(_last_unwatched_mlps(adapter, fixed)):
            stack.enter_context(intercepted([(mlp, lambda call: call.input[:, readers])]))
            stack.enter_context(mlp.register_forward_hook(spread))
        yield


def _last_unwatched_mlps(adapter: Adapter, fixed: Forwards) -> Iterator[nn.Module]:
    """From the top down, until something later reads the other rows."""
    model = adapter.model
    ends = [model.unembed, getattr(model, "ln_final", model.unembed)]
    if not adapter.is_tested or user_hooked(module for end in ends for module in end.modules()):
        return
    for layer, block in reversed(list(enumerate(model.blocks))):
        entry = adapter.hook_points.get(hook_names.residual_before(layer), block)
        before_mlp = {block, entry, *block.attn.modules()}
        if not hasattr(block, "mlp") or block._forward_hooks or user_hooked(set(block.modules()) - before_mlp):
            return
        yield block.mlp
        if block.attn not in fixed or user_hooked(before_mlp):
            return

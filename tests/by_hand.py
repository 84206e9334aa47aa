"""Path patches made by hand on a Hugging Face model, with ordinary hooks and whole forwards."""

from contextlib import ExitStack

import torch

_MLP_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2")


def blocks_of(model):
    return getattr(model.base_model, "layers", None) or model.base_model.h


def _first(owner, *names):
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


def _attention(block):
    return _first(block, "self_attn", "attn", "attention")


def _output_projection(block):
    return _first(_attention(block), "o_proj", "c_proj", "dense")


def _mlp_end(block):
    return _first(block, "post_feedforward_layernorm", "mlp")


def _run(model, tokens, before=(), after=()):
    """Each pair is a module, and a function of its input or of its output that may return another."""
    with ExitStack() as stack:
        for module, function in before:

            def pre(_, args, function=function):
                other = function(args[0])
                return None if other is None else (other, *args[1:])

            stack.enter_context(module.register_forward_pre_hook(pre))
        for module, function in after:
            stack.enter_context(module.register_forward_hook(lambda _, args, out, function=function: function(out)))
        return model(tokens, use_cache=False).logits


def _seen(model, tokens, module, side, before=(), after=()):
    held = []
    watch = [(module, lambda value: held.append(value.clone()))]
    _run(model, tokens, [*before, *watch * (side == "input")], [*after, *watch * (side == "output")])
    return held[0]


def _head_columns(model, z, head):
    size = z.shape[-1] // model.config.num_attention_heads
    return torch.arange(z.shape[-1]) // size == head


def _change(model, tokens, sender, donors):
    """In the stream, when the sender's output is the mean of the donors', or zero."""
    blocks = blocks_of(model)
    if sender == "embed":
        module, side = blocks[0], "input"
    elif sender.startswith("mlp"):
        module, side = _mlp_end(blocks[int(sender[3:])]), "output"
    else:
        layer, head = map(int, sender.split("."))
        module, side = _output_projection(blocks[layer]), "input"
    own = _seen(model, tokens, module, side)
    change = (0 if donors is None else _seen(model, donors, module, side).mean(0)[: tokens.shape[1]]) - own
    if "." not in sender:
        return change
    change = module(change * _head_columns(model, own, head)) - module(0 * own)
    if hasattr(blocks[layer], "post_feedforward_layernorm"):  # then attention's output is normalised too
        gain = blocks[layer].post_attention_layernorm.weight + model.config.model_type.startswith("gemma")
        change = change * gain * (module(own).square().mean(-1, keepdim=True) + model.config.rms_norm_eps).rsqrt()
    return change


def _projection(model, block, name):
    """The module that makes this input, and which of its columns do."""
    attention, index = _attention(block), "qkv".index(name)
    if hasattr(attention, "q_proj"):
        return getattr(attention, f"{name}_proj"), torch.tensor(True)
    width = model.config.hidden_size
    if hasattr(attention, "c_attn"):
        return attention.c_attn, torch.arange(3 * width) // width == index
    return attention.query_key_value, torch.arange(3 * width) // (
        width // model.config.num_attention_heads
    ) % 3 == index


def patched_forward(model, senders, receiver, name="in", donors=None, at=lambda position: True):
    """A function from tokens to logits. `donors` are tokens, and `at` says at which positions the senders change."""
    blocks = blocks_of(model)

    def forward(tokens):
        acts = torch.tensor([at(position) for position in range(tokens.shape[1])])[:, None]
        change = acts * sum(_change(model, tokens, sender, donors) for sender in senders)
        if receiver == "logits":
            final = _first(model.base_model, "norm", "ln_f", "final_layer_norm")
            return _run(model, tokens, [(final, lambda stream: stream + change)])
        if receiver.startswith("mlp"):
            block = blocks[int(receiver[3:])]
            reader = block.mlp if model.config.model_type == "olmo2" else _first(block, *_MLP_NORMS)
            return _run(model, tokens, [(reader, lambda stream: stream + change)])

        layer, head = map(int, receiver.split("."))
        projection, columns = _projection(model, blocks[layer], name)
        moved = _seen(model, tokens, projection, "output", [(blocks[layer], lambda stream: stream + change)])
        output = _output_projection(blocks[layer])
        z = _seen(model, tokens, output, "input", after=[(projection, lambda own: torch.where(columns, moved, own))])
        return _run(model, tokens, [(output, lambda own: torch.where(_head_columns(model, z, head), z, own))])

    return forward

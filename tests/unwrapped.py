"""What an unwrapped Hugging Face model does, found with plain torch hooks and autograd, for any tiny family."""

import re
from contextlib import ExitStack

import tiny
import torch
from torch.overrides import TorchFunctionMode

DIGITS = list(range(6, 16))
_OUTPUT_PROJECTION = re.compile(r"\.(\d+)\.\w*att\w*(\.attention)?\.(o_proj|out_proj|c_proj|dense)$")
_OTHER_WRITER = re.compile(r"\.\d+\.(mlp|feed_forward|fc2|conv)$")


def output_projections(reference):
    found = ((_OUTPUT_PROJECTION.search(name), module) for name, module in reference.named_modules())
    return {int(match[1]): module for match, module in found if match}


def without_head(reference, layer, head):
    def zero(_, args):
        return (args[0].unflatten(-1, (tiny.HEADS, -1)) * (torch.arange(tiny.HEADS) != head)[:, None]).flatten(-2)

    return output_projections(reference)[layer].register_forward_pre_hook(zero)


class _ScalesHeld(TorchFunctionMode):
    """No gradient passes through the scale of a norm."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.layer_norm:
            given = dict(zip(("x", "shape", "weight", "bias", "eps"), args, strict=False)) | (kwargs or {})
            centred = given["x"] - given["x"].mean(-1, keepdim=True)
            out = centred * (centred.square().mean(-1, keepdim=True) + given["eps"]).rsqrt().detach()
            out = out if given["weight"] is None else out * given["weight"]
            return out if given["bias"] is None else out + given["bias"]
        out = function(*args, **(kwargs or {}))
        return out.detach() if function in (torch.rsqrt, torch.pow) else out


def direct_effects(reference, tokens):
    """By layer, `[head, digit]` at the last token: z times the gradient that takes no path but the direct one."""
    z = {}

    def as_leaf(layer):
        def hook(_, args):
            z[layer] = args[0].detach().requires_grad_()
            return z[layer]

        return hook

    def cut(module, args, out):
        if len(args) == 2:  # BLOOM's MLP adds the stream itself
            return (out - args[1]).detach() + args[1]
        return (out[0].detach(), *out[1:]) if isinstance(out, tuple) else out.detach()

    with ExitStack() as stack, _ScalesHeld():
        for layer, module in output_projections(reference).items():
            stack.enter_context(module.register_forward_pre_hook(as_leaf(layer)))
        for name, module in reference.named_modules():
            if _OTHER_WRITER.search(name):
                stack.enter_context(module.register_forward_hook(cut))
        logits = reference(torch.tensor([tokens])).logits[0, -1, DIGITS]
    slopes = [torch.autograd.grad(logit, list(z.values()), retain_graph=True) for logit in logits]
    terms = {layer: torch.stack([(each[at] * z[layer])[0, -1] for each in slopes]) for at, layer in enumerate(z)}
    return {layer: term.detach().unflatten(-1, (tiny.HEADS, -1)).sum(-1).T for layer, term in terms.items()}


@torch.no_grad()
def first_layer_log_odds(reference):
    """`[head, token, other]`: how much more a digit attends to another than to itself, with both at position 0."""
    tokens = torch.tensor([[other, token] for token in DIGITS for other in DIGITS])
    options = dict(position_ids=torch.zeros_like(tokens), attention_mask=torch.ones_like(tokens))
    pattern = reference(tokens, output_attentions=True, **options).attentions[0].double()
    odds = (pattern[:, :, 1, 0] / pattern[:, :, 1, 1]).log().T.unflatten(-1, (10, 10))
    return odds - odds.diagonal(dim1=1, dim2=2)[..., None]  # which takes out ALiBi's slope

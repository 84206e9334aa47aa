"""The alternatives that the benchmark times, written as their own users would write them."""

import numpy as np
import torch
from scipy import optimize, special


class Prompt:
    """One prompt's tokens, for a tokenizer with a BOS and one token per digit."""

    def __init__(self, tokenizer, samples, device):
        self.digits = torch.tensor(tokenizer.convert_tokens_to_ids(list("0123456789")), device=device)
        text = "".join(f"{number:02d}," for number in samples)
        self.tokens = torch.tensor(
            [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)], device=device
        )

    def ten(self, n):
        """The first n samples, followed by each first digit."""
        return torch.cat([self.tokens[: 1 + 3 * n].expand(10, -1), self.digits[:, None]], dim=1)

    def density(self, first_logits, last_logits):
        first, last = (logits[..., self.digits].float().softmax(-1) for logits in (first_logits, last_logits))
        return (first[..., None] * last).flatten(-2).cpu().numpy()


def cached_forwards(model, prompt, n, cache):
    """The paper's method at one length: `cache` holds all but the last sample, and is left holding all."""
    first = model(prompt.tokens[None, cache.get_seq_length() : 1 + 3 * n], past_key_values=cache).logits[0, -1]
    last = []
    for digit in prompt.digits:
        last.append(model(digit.view(1, 1), past_key_values=cache).logits[0, -1])
        cache.crop(-1)
    return prompt.density(first, torch.stack(last))


def tree_positions(prompt, lengths):
    ends = 1 + 3 * torch.tensor(lengths, device=prompt.tokens.device)
    return torch.cat([torch.arange(int(ends.max()), device=ends.device), ends.repeat_interleave(10)]), ends


def masked_forward(model, prompt, lengths):
    """One Hugging Face forward over the packed tree, with a 4D mask."""
    positions, ends = tree_positions(prompt, lengths)
    trunk, rows = int(ends.max()), torch.arange(len(positions), device=ends.device)
    visible = ((rows < trunk) & (rows < positions[:, None])) | (rows == rows[:, None])
    mask = torch.zeros(visible.shape, dtype=model.dtype, device=ends.device).masked_fill(~visible, -torch.inf)
    tokens = torch.cat([prompt.tokens[:trunk], prompt.digits.repeat(len(lengths))])
    logits = model(tokens[None], attention_mask=mask[None, None], position_ids=positions[None], use_cache=False).logits[
        0
    ]
    return prompt.density(logits[ends - 1], logits[trunk:].view(len(lengths), 10, -1))


def ten_prompts(forward, prompt, lengths):
    return np.stack([prompt.density((logits := forward(prompt.ten(n)))[0, -2], logits[:, -1]) for n in lengths])


def _columns(model, head):
    return slice(head * model.config.head_dim, (head + 1) * model.config.head_dim)


def hugging_face_hook(model, layer, head, mean, positions=None):
    """Mean-ablate one head until the handle is removed. `mean` is [position, d_head]."""

    def ablate(module, inputs):
        inputs[0][..., _columns(model, head)] = mean[: inputs[0].shape[1]] if positions is None else mean[positions]

    return model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(ablate)


def lens_forward(model, layer, head, mean):
    def ablate(z, hook):
        z[:, :, head] = mean[: z.shape[1]]
        return z

    hooks = [(f"blocks.{layer}.attn.hook_z", ablate)]
    return torch.no_grad()(lambda tokens: model.run_with_hooks(tokens, fwd_hooks=hooks))


def nnsight_forward(traced, layer, head, mean):
    def forward(tokens):
        with traced.trace(tokens):
            traced.model.layers[layer].self_attn.o_proj.input[..., _columns(traced, head)] = mean[: tokens.shape[1]]
            logits = traced.lm_head.output.save()
        return logits

    return forward


def lbfgs_residuals(pdfs, samples):
    """One bounded L-BFGS-B fit per length; row i has seen i + 1 samples."""

    def distance(point, pdf, offsets):
        bandwidth, shape = np.exp(point)
        scale = np.sqrt(special.gamma(3 / shape + 1) / (3 * special.gamma(1 / shape + 1)))
        kde = np.exp(-((scale * offsets / bandwidth) ** shape)).sum(1)
        return np.sqrt(np.square(np.sqrt(pdf) - np.sqrt(kde / kde.sum())).sum() / 2)

    settings = {"x0": np.log([10, 1]), "method": "L-BFGS-B", "bounds": np.log([[0.1, 1000], [0.1, 10]])}
    offsets = abs(np.arange(100.0)[:, None] - samples)
    return np.array(
        [optimize.minimize(distance, args=(pdf, offsets[:, :n]), **settings).fun for n, pdf in enumerate(pdfs, 1)]
    )


def pairwise_inpca(pdfs):
    squared = 1 - np.sqrt(pdfs) @ np.sqrt(pdfs).T
    eigenvalues, vectors = np.linalg.eigh(-(squared - squared.mean(0) - squared.mean(1)[:, None] + squared.mean()) / 2)
    return vectors[:, ::-1] * np.sqrt(abs(eigenvalues[::-1]))

"""A transformer with constructed weights, whose heads are known.

The residual stream is a row of named slots. Layer 0 copies each token's predecessor; layer 1 holds the planted heads.
"""

import numpy as np
import tiny
import torch
import transformers

POSITIONS, HEADS, D_HEAD = 200, 8, 208
D_MODEL = HEADS * D_HEAD
DISPERSIVE, INDUCTION, COPIER, SUCCESSOR, EVEN, NOISE, LOOKER, LAST_COPIER = ((1, head) for head in range(HEADS))
WRITE_BANDWIDTH, LOOK_BANDWIDTH = 1.5, 1.2
# A large constant fixes every LayerNorm's scale, which makes it the identity on the slots.
ANCHOR = 1000.0


def slots(size):
    sizes = dict(token=size, previous=size, output=size, position=POSITIONS, place=3, one=1, bos=1)
    starts = np.cumsum([0, *sizes.values()])
    return {name: slice(start, start + width) for (name, width), start in zip(sizes.items(), starts, strict=False)}


def build(style="digits", kind=tiny.CLASSES[0], write_bandwidth=WRITE_BANDWIDTH):
    words = tiny.tokenizer(style)
    size = 10 if style == "digits" else 100
    numbers = words.convert_tokens_to_ids([f"{value:0{len(str(size - 1))}d}" for value in range(size)])
    period, at = 3 if style == "digits" else 2, slots(size)
    config = transformers.GPT2Config(
        vocab_size=len(words), n_positions=POSITIONS, n_embd=D_MODEL, n_layer=2, n_head=HEADS, n_inner=4,
        tie_word_embeddings=False, bos_token_id=0, eos_token_id=1, scale_attn_weights=True,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(ANCHOR * (2 / D_MODEL) ** 0.5 if ".ln_" in name and name.endswith("weight") else 0)

    body, eye = model.transformer, torch.eye(size)
    body.wte.weight[numbers, at["token"]] = eye
    body.wpe.weight[:, at["position"]] = torch.eye(POSITIONS)
    body.wpe.weight[1:, at["place"]] = torch.eye(3)[torch.arange(POSITIONS - 1) % period]
    body.wpe.weight[:, at["one"]] = 1
    body.wpe.weight[0, at["bos"]] = 1
    body.wpe.weight[:, -2:] = torch.tensor([ANCHOR, -ANCHOR])
    model.lm_head.weight[numbers, at["output"]] = eye

    def plant(head, scores=(), reads="token", writes=None, into="output"):
        """`scores` are (query slot, key slot, matrix) terms; `writes` maps the slot read to the slot written."""
        layer, index = head
        attention, used = body.h[layer].attn, index * D_HEAD
        if writes is not None:
            attention.c_attn.weight[at[reads], 2 * D_MODEL + used : 2 * D_MODEL + used + size] = eye
            attention.c_proj.weight[used : used + size, at[into]] = writes
        for query, key, matrix in scores:
            width = matrix.shape[1]
            attention.c_attn.weight[at[query], used : used + width] = matrix * D_HEAD**0.5
            attention.c_attn.weight[at[key], D_MODEL + used : D_MODEL + used + width] = torch.eye(width)
            used += width

    def on_place(place, strength=20.0):
        return "one", "place", strength * torch.eye(3)[place][None]

    def only_at(place):
        """Elsewhere the head rests on the BOS token."""
        return "place", "bos", 60 * (1 - torch.eye(3)[place][:, None])

    first_digits = [on_place(0), only_at(period - 1)]
    value = torch.arange(size)
    offset = value - value[:, None]
    first, last = (offset == 0, offset == 0) if size == 10 else (value // 10 == value[:, None] // 10, offset % 10 == 0)
    plant((0, 0), [("position", "position", 30 * torch.eye(POSITIONS).roll(-1, 1))], writes=eye, into="previous")
    plant(DISPERSIVE, first_digits, writes=4 * torch.exp(-0.5 * (offset / write_bandwidth) ** 2))
    plant(COPIER, first_digits, writes=1.5 * first)
    plant(LAST_COPIER, [on_place(period - 2), only_at(0 if size == 10 else 1)], writes=1.0 * last)
    plant(SUCCESSOR, first_digits, writes=1.0 * (offset == 1))
    plant(EVEN, [on_place(0)], writes=torch.ones(size, size))
    plant(INDUCTION, [("token", "previous", 12 * eye), on_place(1, 12.0), only_at(0)], writes=1.0 * eye)
    plant(LOOKER, [("token", "token", -0.5 * (offset / LOOK_BANDWIDTH) ** 2), on_place(0)])
    generator = torch.Generator().manual_seed(0)
    for head in [NOISE, *((0, index) for index in range(1, HEADS))]:
        scores, writes = torch.randn(2, size, size, generator=generator)
        plant(head, [("token", "token", scores)], writes=0.2 * writes)
    return tiny.wrap(model, kind, words)

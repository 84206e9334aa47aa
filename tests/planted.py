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


class Planter:
    """An empty two-layer GPT-2 into which heads are written."""

    def __init__(self, style="digits"):
        self.words = tiny.tokenizer(style)
        self.size = size = 10 if style.startswith("digits") else 100
        numbers = self.words.convert_tokens_to_ids([f"{value:0{len(str(size - 1))}d}" for value in range(size)])
        self.period, self.at, self.eye = 3 if size == 10 else 2, slots(size), torch.eye(size)
        self.offset = torch.arange(size) - torch.arange(size)[:, None]
        config = transformers.GPT2Config(
            vocab_size=len(self.words), n_positions=POSITIONS, n_embd=D_MODEL, n_layer=2, n_head=HEADS, n_inner=4,
            tie_word_embeddings=False, bos_token_id=0, eos_token_id=1, scale_attn_weights=True,
        )  # fmt: skip
        self.model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        self.model.requires_grad_(False)
        for name, weight in self.model.named_parameters():
            weight.fill_(ANCHOR * (2 / D_MODEL) ** 0.5 if ".ln_" in name and name.endswith("weight") else 0)

        body, at = self.model.transformer, self.at
        body.wte.weight[numbers, at["token"]] = self.eye
        body.wpe.weight[:, at["position"]] = torch.eye(POSITIONS)
        body.wpe.weight[1:, at["place"]] = torch.eye(3)[torch.arange(POSITIONS - 1) % self.period]
        body.wpe.weight[:, at["one"]] = 1
        body.wpe.weight[0, at["bos"]] = 1
        body.wpe.weight[:, -2:] = torch.tensor([ANCHOR, -ANCHOR])
        self.model.lm_head.weight[numbers, at["output"]] = self.eye

    def plant(self, head, scores=(), reads="token", writes=None, into="output"):
        """`scores` are (query slot, key slot, matrix) terms; `writes` maps the slot read to the slot written."""
        (layer, index), at, size = head, self.at, self.size
        attention, used = self.model.transformer.h[layer].attn, index * D_HEAD
        if writes is not None:
            attention.c_attn.weight[at[reads], 2 * D_MODEL + used : 2 * D_MODEL + used + size] = self.eye
            attention.c_proj.weight[used : used + size, at[into]] = writes
        for query, key, matrix in scores:
            width = matrix.shape[1]
            attention.c_attn.weight[at[query], used : used + width] = matrix * D_HEAD**0.5
            attention.c_attn.weight[at[key], D_MODEL + used : D_MODEL + used + width] = torch.eye(width)
            used += width

    def plant_previous_token_head(self):
        shift = 30 * torch.eye(POSITIONS).roll(-1, 1)
        self.plant((0, 0), [("position", "position", shift)], writes=self.eye, into="previous")

    def plant_changing_kernel(self, head, early, late, height=3):
        """Early commas read a first digit on its own token, and late ones on the next token, through another kernel."""
        is_late = (torch.arange(POSITIONS) > 50).long()
        place = 20 * torch.eye(3)[is_late]
        self.plant(head, [("position", "place", place), only_at(2)], writes=height * self.bump(early))
        attention, start = self.model.transformer.h[1].attn, head[1] * D_HEAD + 10
        attention.c_attn.weight[self.at["previous"], 2 * D_MODEL + start :][:, :10] = self.eye
        attention.c_proj.weight[start : start + 10, self.at["output"]] = height * self.bump(late)

    @property
    def first_digits(self):
        """Scores with which a comma attends evenly to the first token of every number."""
        return [on_place(0), only_at(self.period - 1)]

    def bump(self, bandwidth):
        return torch.exp(-0.5 * (self.offset / bandwidth) ** 2)

    def wrapped(self, kind=tiny.CLASSES[0]):
        return tiny.wrap(self.model, kind, self.words)


def on_place(place, strength=20.0):
    return "one", "place", strength * torch.eye(3)[place][None]


def only_at(place):
    """Elsewhere the head rests on the BOS token."""
    return "place", "bos", 60 * (1 - torch.eye(3)[place][:, None])


def build(style="digits", kind=tiny.CLASSES[0], write_bandwidth=WRITE_BANDWIDTH):
    planter = Planter(style)
    plant, size, offset, eye = planter.plant, planter.size, planter.offset, planter.eye
    first_digits, value = planter.first_digits, torch.arange(size)
    first, last = (offset == 0, offset == 0) if size == 10 else (value // 10 == value[:, None] // 10, offset % 10 == 0)
    planter.plant_previous_token_head()
    plant(DISPERSIVE, first_digits, writes=4 * planter.bump(write_bandwidth))
    plant(COPIER, first_digits, writes=1.5 * first)
    plant(LAST_COPIER, [on_place(planter.period - 2), only_at(0 if size == 10 else 1)], writes=1.0 * last)
    plant(SUCCESSOR, first_digits, writes=1.0 * (offset == 1))
    plant(EVEN, [on_place(0)], writes=torch.ones(size, size))
    plant(INDUCTION, [("token", "previous", 12 * eye), on_place(1, 12.0), only_at(0)], writes=1.0 * eye)
    plant(LOOKER, [("token", "token", -0.5 * (offset / LOOK_BANDWIDTH) ** 2), on_place(0)])
    generator = torch.Generator().manual_seed(0)
    for head in [NOISE, *((0, index) for index in range(1, HEADS))]:
        scores, writes = torch.randn(2, size, size, generator=generator)
        plant(head, [("token", "token", scores)], writes=0.2 * writes)
    return planter.wrapped(kind)

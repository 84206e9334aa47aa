"""Every verb that runs a model, at the least size, as a function from a model to numbers that no device may change."""

import numpy as np
import tiny
import torch

import dispersive_heads as dh

SAMPLES = dh.targets.gaussian((30, 70), 5).sample(8, prompts=4)
TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}
TRAINING_STEPS = 150
SHORT = {"lengths": [4]}


def spread_over(first, second):
    """A device map of three layers. As under "auto", an unembedding tied to the embedding stays on the first device."""
    early, late = ["embed_tokens", "layers.0"], ["layers.1", "layers.2", "norm", "rotary_emb"]
    return {"lm_head": first} | {f"model.{part}": first if part in early else second for part in early + late}


def joined(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


@torch.enable_grad()
def trained_checkpoint():
    """With tied embeddings. A few seconds of training teach it the task, without which a search would stop early."""
    model, words = tiny.checkpoint("llama", tie_word_embeddings=True), tiny.tokenizer()
    prompts = dh.targets.gaussian((25, 75), (2, 8)).sample(9, prompts=16 * TRAINING_STEPS).samples.values
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for tokens in torch.tensor([tiny.encode(words, prompt) for prompt in prompts]).chunk(TRAINING_STEPS):
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def search_and_what_follows(model):
    found = dh.find_heads(model, prompts=12, lengths=[8])
    wiring = dh.trace_circuit(model, found, prompts=8, leaders=2, steps=1)
    assert found.circuit.any() and wiring.chosen.any()
    return joined(
        found.profile,
        found.attribution,
        found.kept,
        dh.evaluate_circuit(model, found.circuit, SAMPLES, **SHORT).gain,
        dh.kernel_controls(model, found, prompts=2).direct_effect,
        wiring.score,
        wiring.kept,
    )


def one_program(model):
    return dh.fit_programs(model, ["1.0"], dh.targets.gaussian().sample(10, prompts=10, seed=1))


def programs(model):
    fitted = one_program(model)
    return joined(
        dh.extract(model, SAMPLES, orders=2, ablate=fitted, **SHORT).pdf,
        dh.evaluate_programs(model, fitted, SAMPLES, **SHORT).kl,
    )


def accounts(model):
    return dh.compare_accounts(dh.extract(model, SAMPLES, lengths=[8]), device=model.embed.W_E.device).residual


PATTERN = "blocks.1.attn.hook_pattern"
MIXED = dh.Ablation([(1, 0)], "resample", mlps=[0], roles=["comma"])
JOBS = {
    "extract": lambda model: dh.extract(model, SAMPLES, ablate=MIXED).pdf,
    "sweep": lambda model: dh.sweep(model, SAMPLES, screen=2, **SHORT).effect.sel(measure=["cross_entropy", "width"]),
    "sink": lambda model: dh.sweep(model, SAMPLES, over="mlps", ablate=dh.SinkEdit(["1.0"], 1), **SHORT).pdf,
    "cache": lambda model: dh.cache(model, SAMPLES, PATTERN, **SHORT)[PATTERN],
    "attention": lambda model: dh.attention(model, SAMPLES, [(0, 1), (1, 0)]).pattern,
    "direct_effects": lambda model: dh.direct_effects(model, SAMPLES, **SHORT).direct,
    "weight_kernels": lambda model: dh.weight_kernels(model)[["qk", "ov"]].to_dataarray(),
    "head_activity": lambda model: dh.head_activity(model, SAMPLES, **SHORT).activity,
    "programs": programs,
    "dose_slopes": lambda model: dh.dose_slopes(model, against="width", prompts=4, **SHORT).slope,
    "trace_order": lambda model: dh.trace_order(model, length=4, count=2, prompts=2).attribution,
    "trace_narrowing": lambda model: dh.trace_narrowing(model, few=2, repeats=2, count=2, prompts=2, orders=1).width,
    "compare_accounts": accounts,
    "patch_paths": lambda model: dh.patch_paths(model, SAMPLES, receiver="2.1", senders=["0.1", "mlp1"], **SHORT).pdf,
    "layer_lens": lambda model: dh.layer_lens(model, SAMPLES, **SHORT).pdf,
}
# Nearly all of their time goes into fits on the CPU, which a simulated device would slow down tenfold.
SLOW_JOBS = {
    "dispersion_test": lambda model: dh.dispersion_test(model, one_program(model), SAMPLES, **SHORT).loss_change,
}
# Only for a model that does the task.
SEARCH = {"find_heads": search_and_what_follows}

"""Time path patching beside a TransformerLens loop, and the scoring of edges beside a plain backward pass.

The loop is timed on a few edges and scaled up; ours does the whole job. All rows are for GPT-2.
"""

import argparse
import time

import numpy as np
import torch
from common import table

import dispersive_heads as dh

MODEL = "openai-community/gpt2"
RECEIVERS = [(10, 2), (11, 10)]
LENGTHS = [4, 8, 16, 32]
SAMPLES = dh.targets.gaussian((25, 75), (2, 8)).sample(32, prompts=8)
TIMED_EDGES = [((4, 10), "k"), ((7, 2), "q"), ((0, 1), "v")]
STEPS = 3


def seconds(call):
    """Of processor time on a CPU, which other work on the machine moves less than it does the clock."""
    clock = time.perf_counter if torch.cuda.is_initialized() else time.process_time
    start, value = clock(), call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return value, clock() - start


def tokens_of(model, values):
    texts = ["".join(f"{number:02d}," for number in prompt) for prompt in values]
    return model.to_tokens(texts, prepend_bos=True)


def densities(model, logits):
    numbers = model.tokenizer.convert_tokens_to_ids([f"{number:02d}" for number in range(100)])
    return logits[:, [2 * n for n in LENGTHS]][..., numbers].softmax(-1)


def split_input_loop(model, receiver, donors):
    """One forward per edge, with a hook on the receiver's own copy of the stream. Gives densities and seconds."""
    tokens = tokens_of(model, SAMPLES.samples.values)
    with torch.no_grad():
        clean, mean = (
            model.run_with_cache(each, names_filter=lambda name: name.endswith("hook_z"), return_type=None)[1]
            for each in (tokens, tokens_of(model, donors))
        )
        model.set_use_split_qkv_input(True)
        timings = []
        for (layer, head), name in TIMED_EDGES:
            change = (mean["z", layer].mean(0) - clean["z", layer])[:, :, head] @ model.blocks[layer].attn.W_O[head]

            def patch(stream, hook, change=change):
                stream = stream.clone()
                stream[:, :, receiver[1]] += change
                return stream

            hooks = [(f"blocks.{receiver[0]}.hook_{name}_input", patch)]
            timings.append(seconds(lambda hooks=hooks: densities(model, model.run_with_hooks(tokens, fwd_hooks=hooks))))
        model.set_use_split_qkv_input(False)
    return np.array([pdf.cpu().numpy() for pdf, _ in timings]), np.mean([taken for _, taken in timings])


def path_patching(model, receiver):
    paths, ours = seconds(lambda: dh.patch_paths(model, SAMPLES, receiver=receiver, progress=False))
    theirs, per_edge = split_input_loop(model, receiver, paths.donors.values)
    same = [paths.pdf.sel(sender=f"{layer}.{head}", input=name) for (layer, head), name in TIMED_EDGES]
    edges = paths.exact.size
    job = f"all {edges} inputs of head {paths.receiver}, 8 prompts"
    return (
        job,
        "a loop with split q, k and v",
        ours,
        edges * per_edge,
        f"differs by {abs(np.array(same) - theirs).max():.0e}",
    )


def edge_scores(model, found):
    def score():
        return dh.trace_circuit(model, found, prompts=16, steps=STEPS, scores_only=True, progress=False)

    score_once = dh.trace_circuit(model, found, prompts=4, steps=1, scores_only=True, progress=False)  # runs the donors
    wiring, ours = seconds(score)
    tokens = tokens_of(model, wiring.samples.values[wiring.selected.values, :32])

    def plain():
        """To the embedding only, since the weights' gradients are no part of the job."""
        stream = model(tokens, stop_at_layer=0).requires_grad_()
        densities(model, model(stream, start_at_layer=0)).log().mean().backward()

    model.requires_grad_(False)
    theirs = min(seconds(plain)[1] for _ in range(2))
    job = f"one step's scores of {score_once.sizes['edge']} edges, 8 prompts"
    return job, "a plain forward and backward", ours / STEPS, theirs, f"costs {ours / STEPS / theirs:.2f} of them"


def rows(model, found):
    """For each job: its name, the alternative, our seconds, its seconds, and a check."""
    return [*(path_patching(model, receiver) for receiver in RECEIVERS), edge_scores(model, found)]


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--found", help="a saved search on GPT-2; by default one is run")
    args = arguments.parse_args()
    gpt2 = dh.load_model(MODEL)
    search = dh.load(args.found) if args.found else dh.find_heads(gpt2)
    table(
        [
            {"job": job, "against": against, "ours (s)": ours, "theirs (s)": theirs}
            | {"ratio": f"{theirs / ours:.3g}x", "check": check}
            for job, against, ours, theirs, check in rows(gpt2, search)
        ]
    )

"""Time the public functions beside the alternatives, in one run, and check that both give the same numbers.

The slowest baselines are timed on a few lengths or heads and scaled up; ours always do the whole job.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile

import baselines
import numpy as np
import torch
import transformers
from common import DEFAULT_MODEL, table
from timing import timed

import dispersive_heads as dh

LENGTHS = [4, 8, 16, 32]
TASK = dh.targets.gaussian((25, 75), (2, 8))
LLAMA_7B = dict(
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    max_position_embeddings=4096,
)
rows = []


def report(job, against, ours, theirs, note=""):
    rows.append(
        {
            "job": job,
            "against": against,
            "ours (s)": f"{ours.seconds:.3g}",
            "theirs (s)": f"{theirs:.4g}",
            "ratio": f"{theirs / ours.seconds:.3g}x",
            "peak GiB": f"{ours.peak_gib:.1f}",
            "check": note,
        }
    )


def differs(ours, theirs):
    return f"differs by {abs(np.asarray(ours) - theirs).max():.0e}"


def product_rates(reference):
    """Floating-point operations per second on the MLP's shape."""
    weight = reference.model.layers[0].mlp.up_proj.weight
    x = torch.randn(2048, weight.shape[1]).to(weight)
    products = {"torch's": lambda: torch.nn.functional.linear(x, weight)}
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products["oneDNN's"] = lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return {name: 2 * len(x) * weight.numel() / timed(product, 30).seconds for name, product in products.items()}


def trajectory(model, reference):
    samples, job = TASK.sample(200), "trajectory, n = 0..200"
    prompt = baselines.Prompt(model.tokenizer, samples.samples.values[0], reference.device)
    ours = timed(lambda: dh.extract(model, samples, progress=False), 4)
    pdf, steps = ours.value.pdf.values[0], {}
    for n in (20, 60, 100, 140, 180):
        cache = reference(prompt.tokens[None, : 3 * n - 2]).past_key_values
        steps[n] = timed(lambda n=n, cache=cache: baselines.cached_forwards(reference, prompt, n, cache))
    check = differs(pdf[[*steps]], [step.value for step in steps.values()])
    report(job, "the paper's cached forwards", ours, 201 * np.mean([step.seconds for step in steps.values()]), check)
    masked = timed(lambda: baselines.masked_forward(reference, prompt, list(range(201))), 2)
    report(job, "one forward with a 4D mask", ours, masked.seconds, differs(pdf, masked.value))
    weights = sum(each.numel() for each in reference.model.layers.parameters() if each.ndim == 2)
    operations = 2 * weights * dh.token_table(model, samples).sizes["token"]
    for name, rate in product_rates(reference).items():
        report(job, f"its weight products at {name} rate", ours, operations / rate, f"{rate / 1e9:.0f} GFLOP/s")
    return ours.value


def sweep(model, reference, name):
    samples = TASK.sample(32)
    prompt = baselines.Prompt(model.tokenizer, samples.samples.values[0], reference.device)
    ours = timed(lambda: dh.sweep(model, samples, progress=False))
    layer, head, heads = model.cfg.n_layers // 2, 1, model.cfg.n_layers * model.cfg.n_heads
    site = f"blocks.{layer}.attn.hook_z"
    donors = dh.cache(model, ours.value.donors.values, site, lengths=[33])[site]
    mean = torch.tensor(donors.values[:, :, head].mean(0)).to(reference.device, reference.dtype)

    def hugging_face():
        with baselines.hugging_face_hook(reference, layer, head, mean):
            return baselines.ten_prompts(lambda tokens: reference(tokens, use_cache=False).logits, prompt, LENGTHS)

    def packed():
        with baselines.hugging_face_hook(reference, layer, head, mean, baselines.tree_positions(prompt, LENGTHS)[0]):
            return baselines.masked_forward(reference, prompt, LENGTHS)

    loops = {
        "ten prompts per length, Hugging Face": hugging_face,
        "the same, TransformerLens": lambda: baselines.ten_prompts(
            baselines.lens_forward(model, layer, head, mean), prompt, LENGTHS
        ),
        "a forward per head over the packed tree": packed,
    }
    if importlib.util.find_spec("nnsight"):
        import nnsight

        traced = nnsight.NNsight(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=reference.dtype).to(reference.device)
        )
        loops["ten prompts per length, nnsight"] = lambda: baselines.ten_prompts(
            baselines.nnsight_forward(traced, layer, head, mean), prompt, LENGTHS
        )
    for against, loop in loops.items():
        one = timed(loop, 2)
        check = differs(ours.value.pdf.sel(layer=layer, head=head, prompt=0), one.value)
        report(f"exact sweep, {heads} heads", against, ours, heads * one.seconds, check)


def screen(model, prompts):
    samples = TASK.sample(32, prompts=prompts, seed=1)
    exact, screened = (timed(lambda on=on: dh.sweep(model, samples, screen=on, progress=False)) for on in (False, True))
    leaders = np.argsort(-abs(exact.value.effect.sel(measure="cross_entropy").values), axis=None)[:10]
    found = screened.value.exact.values.ravel()[leaders].sum()
    report(
        f"screened sweep, {prompts} prompts", "our exact sweep", screened, exact.seconds, f"finds {found} of its top 10"
    )


def densities(run):
    run = run.sel(n=slice(1, None))
    ours = timed(lambda: dh.fit_kernel(run), 5)
    theirs = timed(lambda: baselines.lbfgs_residuals(run.pdf.values[0], run.samples.values[0]))
    excess = ours.value.residual.values[0] - theirs.value
    check = f"worse by at most {excess.max():.0e}; better by over 1e-4 in {(excess < -1e-4).sum()}"
    report("200 kernel fits", "L-BFGS-B per length", ours, theirs.seconds, check)

    runs = {
        "model": run,
        "fit": ours.value,
        "kde": dh.estimators.kde(run, lengths=run.n),
        "histogram": dh.estimators.histogram(run, lengths=run.n),
    }
    ours = timed(lambda: dh.inpca(runs, guides=False), 10)
    theirs = timed(lambda: baselines.pairwise_inpca(np.concatenate([each.pdf.values[0] for each in runs.values()])), 10)
    check = differs(abs(ours.value.position[:, :3]), abs(theirs.value[:, :3]))
    report("InPCA of 800 densities", "pairwise distances and eigh", ours, theirs.seconds, check)


def start_up():
    for job, arguments in {
        "import": ["-c", "import dispersive_heads"],
        "--help": ["-m", "dispersive_heads", "--help"],
    }.items():
        ours = timed(
            lambda arguments=arguments: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), 3
        )
        report(f"`{job}`", "half a second", ours._replace(peak_gib=0), 0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a LLaMA-like model with one token per digit")
    parser.add_argument("--gpu", action="store_true", help="random weights of LLaMA-2 7B's shape, in bfloat16, on CUDA")
    parser.add_argument("--screen-prompts", type=int, default=8, help="0 leaves out the screened sweep")
    args = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if args.gpu else ("cpu", torch.float32)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if args.gpu:
            with torch.device(device):
                transformers.AutoModelForCausalLM.from_config(
                    transformers.LlamaConfig(**LLAMA_7B), dtype=dtype
                ).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
        name = folder if args.gpu else args.model
        model = dh.load_model(name, device=device, dtype=dtype)
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
        run = trajectory(model, reference)
        sweep(model, reference, name)
        if args.screen_prompts:
            screen(model, args.screen_prompts)
    densities(run)
    start_up()
    print(f"{type(model).__name__}, {device}, {torch.get_num_threads()} threads\n")
    table(rows)


if __name__ == "__main__":
    main()

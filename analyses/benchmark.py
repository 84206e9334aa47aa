"""Time the public functions beside the alternatives, in one run, and check that both give the same numbers.

A ratio is the alternative's time over ours, on one thread. The slowest baselines are timed on a few lengths or heads
and scaled up; ours always do the whole job. The rows `trajectory` and `sweep` need a LLaMA-like model with one token
per digit, and `wiring` is always on GPT-2.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import tempfile
from pathlib import Path

import baselines
import benchmark_release
import benchmark_wiring
import numpy as np
import torch
import transformers
from common import DEFAULT_MODEL, model_named, table
from timing import Row, in_turns, python, timed, use_one_thread

import dispersive_heads as dh

LENGTHS = [4, 8, 16, 32]
TASK = dh.targets.gaussian((25, 75), (2, 8))
# The screen's rule was chosen on TASK, so it is judged on another.
OTHER_TASK = dh.targets.uniform((10, 45), (55, 90))
LLAMA_7B = dict(
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    max_position_embeddings=4096,
)
extract = functools.partial(dh.extract, progress=False)


@functools.cache
def loaded(name, gpu):
    model = dh.load_model(name, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if gpu else torch.float32)
    extract(model, [49, 52, 50])  # the first call also checks the fast path
    return model


def hugging_face(args):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if args.gpu else torch.float32
    )
    return model.to("cuda" if args.gpu else "cpu").requires_grad_(False)


def differs(ours, theirs):
    return f"differs by {abs(np.asarray(ours) - theirs).max():.0e}"


def best_product_rate(reference):
    """Floating-point operations per second on the MLP's shape, by the faster of PyTorch's two libraries."""
    weight = reference.model.layers[0].mlp.up_proj.weight
    x = torch.randn(2048, weight.shape[1]).to(weight)
    products = [lambda _: torch.nn.functional.linear(x, weight)]
    if weight.is_cpu and torch.backends.mkldnn.is_available():
        products.append(lambda _: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return 2 * len(x) * weight.numel() / min(each.seconds for each in in_turns(*products, rounds=15))


def trajectory(args):
    model, reference, job = loaded(args.model, args.gpu), hugging_face(args), "trajectory, n = 0..200"
    samples = [TASK.sample(200, seed=seed) for seed in range(2)]
    prompts = [baselines.Prompt(model.tokenizer, each.samples.values[0], reference.device) for each in samples]
    ours, masked = in_turns(
        lambda turn: extract(model, samples[turn]).pdf.values[0],
        lambda turn: baselines.masked_forward(reference, prompts[turn], list(range(201))),
        rounds=len(samples),
    )
    weights = sum(each.numel() for each in reference.model.layers.parameters() if each.ndim == 2)
    operations, rate = 2 * weights * dh.token_table(model, samples[0]).sizes["token"], best_product_rate(reference)
    yield Row(job, "its weight products alone", ours.seconds, operations / rate, f"{rate / 1e9:.0f} GFLOP/s", "0.71x")
    check = differs(ours.value, masked.value)
    yield Row(job, "one masked Hugging Face forward", ours.seconds, masked.seconds, check, "2.3x")

    steps, prompt = {}, prompts[-1]
    for n in (34, 100, 166):
        cache = reference(prompt.tokens[None, : 3 * n - 2]).past_key_values
        steps[n] = timed(functools.partial(baselines.cached_forwards, reference, prompt, n, cache))
    check = differs(ours.value[[*steps]], [step.value for step in steps.values()])
    theirs = 201 * np.mean([step.seconds for step in steps.values()])
    yield Row(job, "the paper's method: a cached forward per first digit", ours.seconds, theirs, check)


def sweep(args):
    model, reference, samples = loaded(args.model, args.gpu), hugging_face(args), TASK.sample(32)
    prompt = baselines.Prompt(model.tokenizer, samples.samples.values[0], reference.device)
    # A seed of its own, so that the time includes the donors whatever ran before.
    ours = timed(lambda: dh.sweep(model, samples, seed=1, progress=False))
    layer, head, heads = model.cfg.n_layers // 2, 1, model.cfg.n_layers * model.cfg.n_heads
    site = f"blocks.{layer}.attn.hook_z"
    donors = dh.cache(model, ours.value.donors.values, site, lengths=[33])[site]
    mean = torch.tensor(donors.values[:, :, head].mean(0)).to(reference.device, reference.dtype)

    def plain():
        with baselines.hugging_face_hook(reference, layer, head, mean):
            return baselines.ten_prompts(lambda tokens: reference(tokens, use_cache=False).logits, prompt, LENGTHS)

    def packed():
        with baselines.hugging_face_hook(reference, layer, head, mean, baselines.tree_positions(prompt, LENGTHS)[0]):
            return baselines.masked_forward(reference, prompt, LENGTHS)

    loops = {
        "a forward per head over ten prompts per length, in Hugging Face": plain,
        "the same in TransformerLens": lambda: baselines.ten_prompts(
            baselines.lens_forward(model, layer, head, mean), prompt, LENGTHS
        ),
        "a forward per head over the packed tree": packed,
    }
    if importlib.util.find_spec("nnsight"):
        import nnsight

        traced = nnsight.NNsight(hugging_face(args))
        loops["ten prompts per length, in nnsight"] = lambda: baselines.ten_prompts(
            baselines.nnsight_forward(traced, layer, head, mean), prompt, LENGTHS
        )
    for against, loop in loops.items():
        one = timed(loop)
        check = differs(ours.value.pdf.sel(layer=layer, head=head, prompt=0), one.value)
        yield Row(f"exact sweep of {heads} heads, one prompt", against, ours.seconds, heads * one.seconds, check)


def ablation(args):
    model, samples = loaded(args.model, args.gpu), TASK.sample(32, prompts=4)

    def ablated(method, layer):
        return extract(model, samples, lengths=LENGTHS, ablate=dh.Ablation([(layer, 1)], method, seed=2))

    first = timed(lambda: ablated("mean", model.cfg.n_layers - 1))
    mean, zero = in_turns(functools.partial(ablated, "mean"), functools.partial(ablated, "zero"))
    job, check = "a second mean ablation, of another head, 4 prompts", f"the first took {first.seconds:.2g} s"
    yield Row(job, "a zero ablation", mean.seconds, zero.seconds, check, "0.8x")


def screen(args):
    model, samples = loaded(args.model, args.gpu), OTHER_TASK.sample(32, prompts=args.screen_prompts, seed=3)
    # The donors and the clean run are kept between calls, so they are run first and charged to both sides.
    one = samples.isel(prompt=[0])
    donors = timed(lambda: extract(model, one, lengths=LENGTHS, ablate=dh.Ablation([(0, 0)], seed=3))).seconds
    donors -= timed(lambda: extract(model, one, lengths=LENGTHS, ablate=dh.Ablation([(0, 0)], seed=3))).seconds
    shared = donors + timed(lambda: extract(model, samples, lengths=LENGTHS)).seconds
    exact, screened = (
        timed(functools.partial(dh.sweep, model, samples, screen=on, seed=3, progress=False)) for on in (False, True)
    )
    leaders = np.argsort(-abs(exact.value.effect.sel(measure="cross_entropy").values), axis=None)[:10]
    found = screened.value.exact.values.ravel()[leaders].sum()
    check = f"finds {found} of its top 10; {exact.seconds / screened.seconds:.1f}x with donors and clean run at hand"
    job = f"screened sweep, {args.screen_prompts} prompts"
    yield Row(job, "our exact sweep", screened.seconds + shared, exact.seconds + shared, check, "8x, 9 of 10")


def describing(args):
    model, prompts = loaded(args.model, args.gpu), args.kernel_prompts
    kernels = timed(lambda: dh.head_kernels(model, prompts=prompts, progress=False))
    plain = timed(lambda: extract(model, kernels.value.samples.values, lengths=[kernels.value.sizes["sample"]]))
    against = "`extract` on the same prompts, at their full length"
    yield Row(f"`head_kernels`, {prompts} prompts", against, kernels.seconds, plain.seconds, target="0.67x")
    activity, plain = in_turns(
        lambda turn: dh.head_activity(model, TASK.sample(32, prompts=8, seed=10 + turn), progress=False),
        lambda turn: extract(model, TASK.sample(32, prompts=8, seed=10 + turn), lengths=[32]),
        rounds=2,
    )
    yield Row("`head_activity`, 8 prompts", against, activity.seconds, plain.seconds, target="0.67x")


def densities(args):
    run = extract(loaded(args.model, args.gpu), TASK.sample(200)).sel(n=slice(1, None))
    (ours,) = in_turns(lambda _: dh.fit_kernel(run), rounds=5)
    theirs = timed(lambda: baselines.lbfgs_residuals(run.pdf.values[0], run.samples.values[0]))
    excess = ours.value.residual.values[0] - theirs.value
    check = f"residual worse by at most {max(0, excess.max()):.0e}; better by over 1e-4 in {(excess < -1e-4).sum()}"
    yield Row("200 kernel fits", "L-BFGS-B at each length", ours.seconds, theirs.seconds, check, "20x")

    runs = {"model": run, "fit": ours.value}
    runs |= {"kde": dh.estimators.kde(run, lengths=run.n), "histogram": dh.estimators.histogram(run, lengths=run.n)}
    pdfs = np.concatenate([each.pdf.values[0] for each in runs.values()])
    ours, theirs = in_turns(lambda _: dh.inpca(runs, guides=False), lambda _: baselines.pairwise_inpca(pdfs), rounds=5)
    check = differs(abs(ours.value.position[:, :3]), abs(theirs.value[:, :3]))
    yield Row("InPCA of 800 densities", "all distances, and `eigh`", ours.seconds, theirs.seconds, check)


def wiring(args):
    model = model_named(benchmark_wiring.MODEL)
    found = dh.load(args.found) if args.found else dh.find_heads(model)
    return [Row(*row) for row in benchmark_wiring.rows(model, found)]


def start_up(args):
    for job, arguments in {
        "`import`": ["-c", "import dispersive_heads"],
        "`--help`": ["-m", "dispersive_heads", "--help"],
    }.items():
        (ours,) = in_turns(lambda _, arguments=arguments: python(*arguments))
        yield Row(job, "half a second", ours.seconds, 0.5, target="1x")


OWN_ROWS = [trajectory, sweep, ablation, screen, describing, densities, wiring, start_up]
RELEASE_ROWS = [benchmark_release.search, benchmark_release.run, benchmark_release.quick]
ROWS = {rows.__name__: rows for rows in OWN_ROWS + RELEASE_ROWS}


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default all that the other options allow")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--release", type=Path, help="a checkout of the release, for the rows search, run and quick")
    parser.add_argument("--found", help="a saved search on GPT-2, for the row wiring; by default one is run")
    parser.add_argument("--gpu", action="store_true", help="random weights of LLaMA-2 7B's shape, in bfloat16, on CUDA")
    parser.add_argument("--screen-prompts", type=int, default=8)
    parser.add_argument("--kernel-prompts", type=int, default=96)
    args = parser.parse_args()
    args.rows = args.rows or [name for name, rows in ROWS.items() if args.release or rows in OWN_ROWS]
    has_release = args.release and (args.release / "dispersive_heads").is_dir()
    if not has_release and any(ROWS[name] in RELEASE_ROWS for name in args.rows):
        parser.error("the rows search, run and quick need --release, the folder of a checkout")
    return args


def save_random_7b(folder, tokenizer):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**LLAMA_7B), dtype=torch.bfloat16
        )
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def printed(row):
    times = {"ours (s)": f"{row.ours:.3g}", "its time (s)": f"{row.theirs:.4g}"}
    ratio = {"ratio": f"{row.theirs / row.ours:.3g}x", "target": row.target}
    return {"job": row.job, "against": row.against} | times | ratio | {"check": row.check}


def main():
    args = options()
    use_one_thread()
    with tempfile.TemporaryDirectory() as folder:
        if args.gpu:
            save_random_7b(folder, args.model)
            args.model = folder
        rows = [printed(row) for name in args.rows for row in ROWS[name](args)]
    print(f"{args.model}, TransformerLens {importlib.metadata.version('transformer-lens')}\n")
    table(rows)


if __name__ == "__main__":
    main()

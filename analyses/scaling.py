"""Time and peak memory of every public function and command, on a job and on a larger one; and of each notebook.

Times are on one thread. What a job is given is made before its clock starts, and each job has prompts and donors of its
own, so that it gains nothing from what an earlier one left behind.
"""

import argparse
import inspect
import itertools
import tempfile
from functools import cache, partial
from pathlib import Path

import transformers
from common import DEFAULT_MODEL, model_named, table
from timing import python, timed, use_one_thread

import dispersive_heads as dh

LENGTHS = [4, 8, 16, 32]
NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
RUN_NOTEBOOK = "import sys, nbclient, nbformat; nbclient.execute(nbformat.read(sys.argv[1], 4), cwd=sys.argv[2])"
EXPERTS = dict(hidden_size=256, intermediate_size=512, num_hidden_layers=6, num_attention_heads=8, num_local_experts=8)
seeds = itertools.count(100)


def drawn(count=32, prompts=1, digits=2):
    unit = 10**digits / 100
    target = dh.targets.gaussian((25 * unit, 75 * unit), (2 * unit, 8 * unit), digits=digits)
    return target.sample(count, prompts=prompts, seed=next(seeds))


def smooth(count, prompts=1, digits=2, lengths=None):
    """A stand-in for a trajectory that no kernel fits exactly."""
    samples = drawn(count, prompts, digits)
    kde = dh.estimators.kde(samples, "scott", lengths=lengths)
    return kde.assign(pdf=0.8 * kde.pdf + 0.2 * dh.estimators.histogram(samples, 0.1, lengths=lengths).pdf)


def density_jobs(folder):
    """By name: two sizes, and a function from a size to the call that is timed."""

    def fit(count):
        return dh.fit_kernel(smooth(count, 4))

    def saved(prompts):
        dh.save(smooth(200, prompts), path := folder / f"{prompts}.nc")
        return path

    def listed(rows):
        (path := folder / f"{rows}.csv").write_text("id,height\n" + "1,172.5\n" * rows)
        return path

    def two(prompts):
        run = smooth(200, prompts)
        return {"model": run, "kde": dh.estimators.kde(run)}

    long, many = (200, 2000), (6, 60)
    return {
        "fit_kernel, samples": (long, lambda n: partial(dh.fit_kernel, smooth(n))),
        "fit_kernel, three-digit samples": ((20, 200), lambda n: partial(dh.fit_kernel, smooth(n, digits=3))),
        "compare_accounts, samples": ((20, 200), lambda n: partial(dh.compare_accounts, smooth(n))),
        "fit_formula, prompts": (many, lambda p: partial(dh.fit_formula, smooth(32, p, lengths=LENGTHS))),
        "schedule, samples": ((20, 200), lambda n: partial(dh.schedule, fit(n))),
        "fisher_intervals, samples": ((20, 200), lambda n: partial(dh.fisher_intervals, fit(n), 1000)),
        "kde, samples": (long, lambda n: partial(dh.estimators.kde, drawn(n))),
        "histogram, samples": (long, lambda n: partial(dh.estimators.histogram, drawn(n))),
        "gaussian_mixture, samples": (long, lambda n: partial(dh.estimators.gaussian_mixture, drawn(n))),
        "trajectory, samples": (long, lambda n: partial(dh.trajectory, smooth(n).pdf.values, drawn(n))),
        "score, prompts of 200": (many, lambda p: partial(dh.score, smooth(200, p))),
        "inpca, prompts of 200": (many, lambda p: partial(dh.inpca, smooth(200, p))),
        "meta_inpca, prompts of 200": (many, lambda p: partial(dh.meta_inpca, two(p))),
        "plot.density, samples": (long, lambda n: partial(dh.plot.density, smooth(n))),
        "save, prompts of 200": (many, lambda p: partial(dh.save, smooth(200, p), folder / f"saved-{p}.nc")),
        "load, prompts of 200": (many, lambda p: partial(dh.load, saved(p))),
        "read_samples, rows": (
            (100_000, 1_000_000),
            lambda rows: partial(dh.read_samples, listed(rows), column="height", value_range=(100, 200)),
        ),
    }


def model_jobs(name, folder):
    def on(verb, *arguments, model=None, **options):
        """With a seed of its own, if the verb draws anything."""
        own = {"seed": next(seeds), "progress": False}
        own = {key: value for key, value in own.items() if key in inspect.signature(verb).parameters}
        dh.extract(model := model or model_named(name), [49, 52, 50])  # the first call also checks the fast path
        return partial(verb, model, *arguments, **own | options)

    def heads():
        layers = model_named(name).cfg.n_layers
        return [(layer, 0) for layer in sorted({step * (layers - 1) // 4 for step in range(5)})]

    def prefix(words):
        return dh.Format(prefix="Here is a word. " * (words // 4) + "Readings: ")

    def correlate(prompts):
        samples = drawn(prompts=prompts)
        fit = dh.fit_kernel(dh.extract(model_named(name), samples, lengths=LENGTHS))
        return partial(dh.correlate, dh.head_activity(model_named(name), samples), fit)

    def compare(prompts):
        samples = drawn(prompts=prompts)
        sweeps = {method: on(dh.sweep, samples, heads=heads(), method=method)() for method in ("mean", "zero")}
        return partial(dh.compare, sweeps)

    @cache
    def experts():
        """A mixture of experts with random weights."""
        tokenizer = model_named(name).tokenizer
        config = transformers.MixtralConfig(vocab_size=len(tokenizer), num_key_value_heads=2, **EXPERTS)
        for part in (transformers.AutoModelForCausalLM.from_config(config), tokenizer):
            part.save_pretrained(folder / "experts")
        return dh.load_model(str(folder / "experts"))

    found = cache(lambda: dh.find_heads(model_named(name), prompts=8))
    programs = cache(lambda: dh.fit_programs(model_named(name), heads(), drawn(prompts=16)))
    short, few, some = (20, 200), (2, 20), (8, 80)
    return {
        "load_model": ((1,), lambda _: partial(dh.load_model, name)),
        "extract, samples": (short, lambda n: on(dh.extract, drawn(n))),
        "extract, long prompts": ((200, 2000), lambda n: on(dh.extract, drawn(n))),
        "extract, prompts": ((1, 64), lambda p: on(dh.extract, drawn(prompts=p), lengths=LENGTHS)),
        "extract, three-digit samples": ((4, 40), lambda n: on(dh.extract, drawn(n, digits=3))),
        "extract, words of prefix": ((60, 600), lambda words: on(dh.extract, drawn(), format=prefix(words))),
        "extract, orders": (few, lambda k: on(dh.extract, drawn(), lengths=[8, 32], orders=k)),
        "extract, samples on a mixture of experts": (short, lambda n: on(dh.extract, drawn(n), model=experts())),
        "token_table, samples": (short, lambda n: on(dh.token_table, drawn(n))),
        "cache, samples": (short, lambda n: on(dh.cache, drawn(n), "blocks.1.attn.hook_z")),
        "attention, samples": (short, lambda n: on(dh.attention, drawn(n), heads())),
        "plot.attention, samples": (short, lambda n: partial(dh.plot.attention, on(dh.attention, drawn(n), heads())())),
        "direct_effects, prompts": (few, lambda p: on(dh.direct_effects, drawn(prompts=p))),
        "layer_lens, prompts": (few, lambda p: on(dh.layer_lens, drawn(prompts=p))),
        "head_activity, prompts": (few, lambda p: on(dh.head_activity, drawn(prompts=p))),
        "correlate, prompts": ((12, 120), correlate),
        "head_kernels, prompts": (some, lambda p: on(dh.head_kernels, prompts=p)),
        "weight_kernels": ((1,), lambda _: on(dh.weight_kernels)),
        "sweep, prompts for five heads": (few, lambda p: on(dh.sweep, drawn(prompts=p), heads=heads())),
        "table, prompts": (few, lambda p: partial(dh.table, on(dh.sweep, drawn(prompts=p), heads=heads())())),
        "compare, prompts": (few, compare),
        "patch_paths, prompts for five senders": (
            few,
            lambda p: on(dh.patch_paths, drawn(prompts=p), receiver="logits", senders=heads()),
        ),
        "evaluate_circuit, prompts": (few, lambda p: on(dh.evaluate_circuit, heads(), drawn(prompts=p))),
        "find_heads, prompts": (some, lambda p: on(dh.find_heads, prompts=p)),
        "trace_circuit, prompts": ((4, 40), lambda p: on(dh.trace_circuit, found(), prompts=p)),
        "kernel_controls, prompts": (few, lambda p: on(dh.kernel_controls, found(), prompts=p)),
        "dose_slopes, prompts": (some, lambda p: on(dh.dose_slopes, prompts=p)),
        "fit_programs, prompts": (some, lambda p: on(dh.fit_programs, heads(), drawn(prompts=p))),
        "edit_programs": ((1,), lambda _: partial(dh.edit_programs, programs(), writes=0)),
        "evaluate_programs, prompts": (few, lambda p: on(dh.evaluate_programs, programs(), drawn(prompts=p))),
        "dispersion_test, prompts": ((4, 40), lambda p: on(dh.dispersion_test, programs(), drawn(prompts=p))),
        "trace_order, prompts": (few, lambda p: on(dh.trace_order, prompts=p)),
        "trace_narrowing, prompts": (few, lambda p: on(dh.trace_narrowing, prompts=p)),
    }


def command_jobs(name, folder):
    def command(*arguments):
        return partial(python, "-m", "dispersive_heads", *arguments)

    def on_model(verb, prompts, *options):
        out = folder / (f"{verb}-{prompts}" + (".nc" if verb == "extract" else ""))
        return command(verb, "--model", name, "--prompts", prompts, "--out", out, *options)

    def stored(prompts):
        own = Path(tempfile.mkdtemp(dir=folder))
        dh.save(on_disk := dh.extract(model_named(name), drawn(prompts=prompts)), own / "trajectory.nc")
        dh.save(dh.fit_kernel(on_disk), own / "fit.nc")
        return own

    sizes = (2, 20)
    jobs = {
        "command extract, prompts": (sizes, lambda p: on_model("extract", p, "--lengths", "4,8,16,32")),
        "command sweep, prompts for two heads": (sizes, lambda p: on_model("sweep", p, "--heads", "0.0,1.0")),
        "command fit, prompts": (
            sizes,
            lambda p: command("fit", stored(p) / "trajectory.nc", "--out", folder / f"{p}-fit.nc"),
        ),
        "command report, prompts": (sizes, lambda p: command("report", stored(p))),
        "command run --quick": ((1,), lambda _: command("run", "--quick", "--model", name, "--out", folder / "quick")),
        "command run in full": ((1,), lambda _: command("run", "--model", name, "--out", folder / "run")),
    }
    return jobs | {
        f"notebook {path.stem}": ((1,), lambda _, path=path: partial(python, "-c", RUN_NOTEBOOK, path, folder))
        for path in NOTEBOOKS
    }


def measured(name, sizes, prepare):
    runs = [timed(prepare(size))._replace(value=None) for size in sizes]
    return {
        "job": name,
        "sizes": ", ".join(f"{size:,}" for size in sizes) if len(sizes) > 1 else "",
        "seconds": ", ".join(f"{run.seconds:.2g}" if run.seconds < 10 else f"{run.seconds:.0f}" for run in runs),
        "ratio": f"{runs[-1].seconds / runs[0].seconds:.1f}" if len(sizes) > 1 else "",
        # A command's memory is another process's.
        "peak GiB": "" if name.startswith(("command", "notebook")) else f"{runs[-1].peak_gib:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", default=[""], help="run the jobs whose names begin with one of these")
    args = parser.parse_args()
    use_one_thread()
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        jobs = density_jobs(folder) | model_jobs(args.model, folder) | command_jobs(args.model, folder)
        if not (chosen := [job for job in jobs if job.startswith(tuple(args.only))]):
            parser.error(f"no job's name begins so; the jobs are: {'; '.join(jobs)}")
        for job in chosen:
            try:
                rows.append(measured(job, *jobs[job]))
            except dh.InputError as refusal:
                print(f"{job}: {refusal}")
    if rows:
        table(rows)


if __name__ == "__main__":
    main()

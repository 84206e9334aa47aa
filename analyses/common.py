"""What the scripts share: their options, the paper's targets, and trajectories that are extracted once."""

import argparse
import functools
from pathlib import Path

import numpy as np

import dispersive_heads as dh

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
ALL_MODELS = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2", "EleutherAI/pythia-160m"]

# The settings in the authors' code, in bins.
GAUSSIANS = {
    f"{name} Gaussian": dh.targets.gaussian(50, sd) for name, sd in [("wide", 7.14), ("medium", 4.29), ("narrow", 1.43)]
}
UNIFORMS = {
    f"{name} uniform": dh.targets.uniform(50 - half, 50 + half)
    for name, half in [("wide", 17.86), ("medium", 10.71), ("narrow", 3.57)]
}
RANDOM = {f"random, l = {length}": dh.targets.gaussian_process(length, seed=0) for length in (0.5, 0.1, 0.02)}
# Their Student t leaves out Eq. 21's division by the degrees of freedom, which is a change of scale.
HEAVY = {
    f"Student t, v = {dof}": dh.targets.student_t(dof, scale=10 / dof**0.5, support=(12, 87)) for dof in (0.1, 1, 2)
}
TARGETS = GAUSSIANS | UNIFORMS | RANDOM | HEAVY


def parser(description, several=False):
    made = argparse.ArgumentParser(description=description)
    model = {"nargs": "+", "default": ALL_MODELS} if several else {"default": DEFAULT_MODEL}
    made.add_argument("--model", help="a Hugging Face name or a local folder", **model)
    made.add_argument("--out", type=Path, default=Path("results/analyses"), help="where results are kept and reused")
    return made


def options(description, several=False):
    made = parser(description, several)
    made.add_argument("--prompts", type=int, default=8)
    made.add_argument("--samples", type=int, default=200)
    return made.parse_args()


@functools.lru_cache(maxsize=1)
def model_named(name):
    return dh.load_model(name)


def short(name):
    return Path(name).name


def file_name(text):
    return "-".join("".join(letter if letter.isalnum() or letter == "." else " " for letter in text).split())


def study_folder(args, model, seed):
    return args.out / file_name(model) / f"run-seed{seed}"


def saved(args, model, name, compute):
    """A result saved under the model's folder, computed only if it is not there."""
    path = args.out / file_name(model) / f"{file_name(name)}.nc"
    if not path.exists():
        dh.save(compute(), path)
    return dh.load(path)


def trajectory(args, target, model=None):
    model, samples = model or args.model, TARGETS[target].sample(args.samples, prompts=args.prompts)
    return saved(
        args, model, f"{target} {args.prompts}x{args.samples}", lambda: dh.extract(model_named(model), samples)
    )


def seen(run):
    """Without n = 0, where an estimator has nothing to go on."""
    return run.sel(n=slice(1, None))


def show(args, name, figure, folder=None):
    """Save a figure as a PNG, with its name before its title."""
    figure.update_layout(title_text=f"{name}. {figure.layout.title.text}")
    path = args.out / file_name(folder or args.model) / f"{file_name(name)}.png"
    dh.plot.export(figure, path, scale=1)
    print(f"wrote {path}")


def table(rows):
    """Print dictionaries as a Markdown table."""
    lines = [[*rows[0]], ["---"] * len(rows[0])]
    lines += [[f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()] for row in rows]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def columns_table(columns):
    """Print a Markdown table with one column for each dictionary of measures."""
    measures = dict.fromkeys(name for column in columns.values() for name in column)
    table([{"measure": name} | {title: each.get(name, "") for title, each in columns.items()} for name in measures])


def heads_in(chosen):
    return [f"{layer}.{head}" for layer, head in np.argwhere(chosen.transpose("layer", "head").values)]


def head_names(chosen):
    return ", ".join(heads_in(chosen)) or "none"


def interval(result, name, style=".2f"):
    value, low, high = (float(result[name + end]) for end in ("", "_low", "_high"))
    return f"{value:{style}} [{low:{style}}, {high:{style}}]"

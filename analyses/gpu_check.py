"""Check the library on a GPU and time it there. Needs no network, since it makes its own models.

    python analyses/gpu_check.py
    python analyses/gpu_check.py --device cpu --shape tiny      # tries this script, and says nothing about a GPU

It runs the tests marked `gpu`, holds the densities to plain Hugging Face forwards in float32 and bfloat16, compares
every verb with the CPU's answer, and times the long ones. The exit status is 1 if any check fails.
"""

import argparse
import gc
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from common import table
from timing import timed
from torch.utils._python_dispatch import TorchDispatchMode

import dispersive_heads as dh

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
import jobs  # noqa: E402
import tiny  # noqa: E402

LLAMA_3_8B = dict(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
)
TINY = dict(LLAMA_3_8B, hidden_size=32, intermediate_size=64, num_hidden_layers=3, vocab_size=1200)
SHAPES = {"llama-3-8b": LLAMA_3_8B, "tiny": dict(TINY, num_attention_heads=4, num_key_value_heads=2)}
# Dense bfloat16, in TFLOP/s, by the name that the card gives.
PEAK_RATES = {"H100 80GB HBM3": 989, "H100 PCIe": 756, "A100": 312}
FAMILIES = ["llama", "qwen3", "gemma3_text", "olmo2", "gpt_oss"]
# The largest Hellinger distance from the float32 forward of a tiny model.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}
TASK = dh.targets.gaussian((25, 75), (2, 8))
PRODUCT_SIZE = {"cpu": 128, "cuda": 8192}


def options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b", help="the default needs a card of 40 GB")
    parser.add_argument("--prompts", type=int, default=8, help="of the timed verbs; find_heads takes eight times more")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense bfloat16 rate, from its data sheet")
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; to try the script itself, give --device cpu --shape tiny")
    return args


def attempt(name, check, *arguments):
    """A row of the table of checks. A failure is printed, and the other checks still run."""
    try:
        return {"check": name, "result": "passed", "detail": check(*arguments)}
    except Exception as error:
        traceback.print_exc()
        return {"check": name, "result": "FAILED", "detail": " ".join(str(error).split())[:100]}


def gpu_tests():
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=ROOT, capture_output=True, text=True)
    summary = (done.stdout.strip().splitlines() or [""])[-1]
    if done.returncode or "passed" not in summary:
        print(done.stdout, done.stderr, file=sys.stderr)
        raise AssertionError(summary)
    return summary


def distance_to_plain(model, forward, samples, lengths):
    expected, _ = tiny.plain_trajectory(forward, model.tokenizer, samples, lengths)
    found = dh.extract(model, samples, lengths=lengths, progress=False).pdf.values
    return float(np.sqrt(np.square(np.sqrt(found) - np.sqrt(expected)).sum(-1) / 2).max())


def parity(family, dtype, device):
    reference = tiny.checkpoint(family)
    model = dh.load_model(reference, tokenizer=tiny.tokenizer(), device=device, dtype=dtype)
    distance = distance_to_plain(model, tiny.hf_forward(reference), TASK.sample(12).samples.values, [2, 12])
    assert distance <= TOLERANCES[dtype], f"Hellinger distance {distance:.1e}"
    return f"Hellinger distance {distance:.1e}"


def same_as_on_the_cpu(job, on_cpu, on_device):
    expected, found = np.asarray(job(on_cpu)), np.asarray(job(on_device))
    np.testing.assert_allclose(found, expected, **jobs.TOLERANCE)
    return f"differs by {np.nanmax(abs(found - expected)):.0e}"


def checks(device):
    if device.type == "cuda":
        yield attempt("pytest -m gpu", gpu_tests)
    else:
        yield {"check": "pytest -m gpu", "result": "not run", "detail": "they need CUDA"}
    for family in FAMILIES:
        for dtype in TOLERANCES:
            yield attempt(f"{family} in {dtype}", parity, family, dtype, device)
    trained = jobs.trained_checkpoint()
    pair = [dh.load_model(trained, tokenizer=tiny.tokenizer(), device=each) for each in ("cpu", device)]
    for name, job in (jobs.JOBS | jobs.SEARCH | jobs.SLOW_JOBS).items():
        yield attempt(name, same_as_on_the_cpu, job, *pair)


class ProductCounter(TorchDispatchMode):
    """Counts the operations in products of two matrices, which is how weights are applied. Attention is left out."""

    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and result.dtype == torch.bfloat16:
            self.operations += 2 * result.numel() * args[-1].shape[0]
        return result


def peak_rate(args):
    """In TFLOP/s, and where it comes from."""
    if args.peak_tflops:
        return args.peak_tflops, "as given"
    for card, rate in PEAK_RATES.items():
        if card in device_name(args.device):
            return rate, "the card's nominal rate"
    size = PRODUCT_SIZE.get(args.device.type, 2048)
    square = torch.randn(size, size, device=args.device, dtype=torch.bfloat16)
    return 2 * size**3 / timed(lambda: square @ square, 10).seconds / 1e12, "measured on one large product"


def device_name(device):
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def random_model(shape, device):
    config = transformers.LlamaConfig(**shape, bos_token_id=0, eos_token_id=1)
    with device:
        checkpoint = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # As in Llama-3, a number of up to three digits is one token.
    return dh.load_model(checkpoint, tokenizer=tiny.tokenizer("threes"))


def long_verbs(model, prompts):
    """Each as a function of the seed."""
    layers, heads = model.cfg.n_layers, model.cfg.n_heads
    last, found = f"{layers - 1}.0", {}
    senders = [f"{layers // 2}.{head}" for head in range(heads)]

    def samples(seed, count=32):
        return TASK.sample(count, prompts=prompts, seed=seed)

    def search(seed):
        found[seed] = dh.find_heads(model, prompts=8 * prompts, seed=seed, progress=False)

    def trace(seed):
        # A random model has no circuit, so it is given one: a head in every other layer.
        found[seed]["circuit"][::2, 0] = True
        dh.trace_circuit(model, found[seed], prompts=2 * prompts, scores_only=True, seed=seed, progress=False)

    return {
        "extract, n = 0..200": lambda seed: dh.extract(model, samples(seed, 200), progress=False),
        f"sweep, {layers * heads} heads": lambda seed: dh.sweep(model, samples(seed), seed=seed, progress=False),
        "find_heads": search,
        "trace_circuit, scores only": trace,
        f"patch_paths, {heads} senders": lambda seed: dh.patch_paths(
            model, samples(seed), receiver=last, senders=senders, seed=seed, progress=False
        ),
        "layer_lens": lambda seed: dh.layer_lens(model, samples(seed), progress=False),
    }


def benchmark(args, rows):
    loading = timed(lambda: random_model(SHAPES[args.shape], args.device))
    gc.collect()
    rate, origin = peak_rate(args)
    for name, verb in long_verbs(loading.value, args.prompts).items():
        # Counting slows a run, so it has one of its own, which also warms up. Its seed differs, so nothing is reused.
        with ProductCounter() as counter:
            verb(1)
        run = timed(lambda verb=verb: verb(0))
        achieved = counter.operations / run.seconds / 1e12
        rows.append(
            {
                "verb": name,
                "seconds": f"{run.seconds:.3g}",
                "peak GiB": f"{run.peak_gib:.1f}",
                "TFLOP/s": f"{achieved:.3g}",
                "share of peak": f"{achieved / rate:.0%}",
            }
        )
    return f"built and loaded in {loading.seconds:.0f} s; the peak is {rate:.3g} TFLOP/s, {origin}"


def main(arguments=None):
    args, start, timings = options(arguments), time.perf_counter(), []
    if args.device.type == "cuda" and args.device.index is not None:
        torch.cuda.set_device(args.device)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", dh.PlainPathNotice)
    results = [*checks(args.device), attempt(f"benchmark, {args.shape} in bfloat16", benchmark, args, timings)]
    print(f"\n{device_name(args.device)}, PyTorch {torch.__version__}, {time.perf_counter() - start:.0f} s in all\n")
    table(results)
    if timings:
        table(timings)
        print("A random model cannot do the task, so find_heads described its heads but chose no circuit.")
    return int(any(row["result"] == "FAILED" for row in results))


if __name__ == "__main__":
    sys.exit(main())

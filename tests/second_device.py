"""Two pretend accelerators, which compute on the CPU but refuse, as CUDA does, to mix tensors of different devices.

They catch a forgotten `.to` or `.cpu` where there is no GPU. They change PyTorch for good, so this runs as a script:

    python second_device.py [JOB ...]

Every job of `jobs.py` runs on the CPU, on the second device alone, and spread over both, to the same numbers.
"""

import contextlib
import os
import sys
import tempfile
import traceback
import warnings

import jobs
import numpy as np
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dispersive_heads as dh

FIRST, SECOND = "pretend:0", "pretend:1"
CPU = torch.device("cpu")
aten = torch.ops.aten
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        made.held = held
        return made

    def tolist(self):
        return self.held.tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return compute(function, args, dict(kwargs or {}))


def mapped(function, value):
    """As `tree_map`, which would take most of the time, for the little nesting that operators have."""
    if isinstance(value, list | tuple):
        return type(value)([mapped(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def devices_among(*arguments):
    """A scalar on the CPU goes with any device."""
    tensors = []
    mapped(tensors.append, arguments)
    return {each.device for each in tensors if each.ndim or not each.is_cpu}


def held(value):
    return mapped(lambda tensor: getattr(tensor, "held", tensor), value)


def compute(function, args, kwargs):
    if function.overloadpacket in TAKE_CPU_INDICES:
        devices = devices_among(args[0], args[2:]) | (devices_among(args[1]) - {CPU})
    else:
        devices = devices_among(args, [*kwargs.values()])
    if len(devices) > 1 and function.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{function} got tensors on {' and '.join(sorted(map(str, devices)))}")
    device = next(iter(devices), CPU)
    if kwargs.get("device") is not None:
        device = torch.device(kwargs["device"])
        if device.type == "pretend":
            # With no index it is the current device, which is the first.
            device, kwargs["device"] = torch.device("pretend", device.index or 0), CPU
    result = function(*held(args), **{name: held(value) for name, value in kwargs.items()})
    if function.overloadpacket.__name__.endswith("_"):
        return args[0]
    return mapped(lambda tensor: Remote(tensor, device), result) if device.type == "pretend" else result


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return compute(function, args, dict(kwargs or {}))


@contextlib.contextmanager
def available():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("pretend")
    torch._C._set_only_lift_cpu_tensors(True)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and these devices have no allocator
    # The pretence holds in this thread alone.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with Dispatch(), torch.autograd.set_multithreading_enabled(False):
        yield


def failures(model, table, expected):
    """Of every job, so that one run shows all that is wrong."""
    for name, job in table.items():
        try:
            np.testing.assert_allclose(job(model), expected[name], **jobs.TOLERANCE)
        except Exception:
            yield f"{name}: {traceback.format_exc(limit=-12)}"


def main(folder, names):
    warnings.simplefilter("error", dh.PlainPathNotice)
    jobs.trained_checkpoint().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    table = {name: job for name, job in (jobs.JOBS | jobs.SEARCH).items() if not names or name in names}
    on_cpu = dh.load_model(folder, device="cpu")
    expected, found = {name: job(on_cpu) for name, job in table.items()}, []
    with available():
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=FIRST) + torch.ones(1, device=SECOND)
            raise AssertionError("the pretend devices mix")
        spread = jobs.spread_over(FIRST, SECOND)
        for place, devices in [({"device": SECOND}, [SECOND]), ({"device_map": spread}, [FIRST, SECOND])]:
            model = dh.load_model(folder, **place)
            assert sorted({str(weight.device) for weight in model.parameters()}) == devices
            found += [f"on {' and '.join(devices)}, {failure}" for failure in failures(model, table, expected)]
    return "\n".join(found) or 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(folder, sys.argv[1:]))

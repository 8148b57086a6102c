"""An imitation of torch_npu: PyTorch gets a device `npu`, whose memory is the stand-in's."""

import atexit
import ctypes
import os
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from . import for_bench

ND = 2

ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so")
_DEVICE = ctypes.CDLL(str(Path(__file__).with_name("libdevice.so")))
_DEVICE.NpuStream.restype = ctypes.c_void_p

# How often the host has read the device since the last call.
take_waits = _DEVICE.NpuTakeWaits

npu = ModuleType("npu")
vars(npu).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 1,
    current_device=lambda: 0,
    current_stream=lambda device=None: SimpleNamespace(npu_stream=_DEVICE.NpuStream()),
    is_current_stream_capturing=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
)
torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
# The device's autograd thread aborts the process if it still needs the GIL while Python ends.
atexit.register(time.sleep, 0.2)
for_bench.add_to(sys.modules[__name__])


def get_npu_format(tensor):
    return ND


def _in_autocast_dtype(operator):
    def call(*args, **kwargs):
        dtype = torch.get_autocast_dtype("npu")
        args = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        with torch.autocast("npu", enabled=False):
            return operator(*args, **kwargs)

    return call


def _histogram(x, *args, **kwargs):
    """Unlike the CPU's, an accelerator's takes integers."""
    return torch.histc(x.cpu().double(), *args, **kwargs).to(x)


_OPERATORS = torch.library.Library("aten", "IMPL", "PrivateUse1")
_OPERATORS.impl("histc", _histogram)
_AUTOCAST = torch.library.Library("aten", "IMPL", "AutocastPrivateUse1")
for _name in "linear", "matmul", "scaled_dot_product_attention":
    _AUTOCAST.impl(_name, _in_autocast_dtype(getattr(torch.ops.aten, _name).default))

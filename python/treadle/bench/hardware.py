"""What the measurements run on."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import importlib.util
import os
import platform
import re
from pathlib import Path

import torch

import treadle
from treadle.bench.results import Environment

_LARGEST_CPU_CACHE = 64 << 20  # A larger cache is shared with many other cores.
_NPU_CACHE = 192 << 20  # Assumed where torch_npu does not give the size.


def _npu_count() -> int:
    if importlib.util.find_spec("torch_npu") is None:
        return 0
    importlib.import_module("torch_npu")  # It adds torch.npu.
    return int(torch.npu.device_count())


def find_device(name: str | None, *, takes_npu: bool = False) -> torch.device:
    if name is None:
        # NPUs come first, since torch_npu's transfer_to_npu makes them pose as CUDA's.
        has_npu = takes_npu and _npu_count() > 0
        name = "npu" if has_npu else "cuda" if torch.cuda.is_available() else "cpu"
    if takes_npu and (npu := re.fullmatch(r"(?:npu|ascend)(?::(\d+))?", name)):
        if (index := int(npu[1] or 0)) >= _npu_count():
            raise ValueError(f"PyTorch finds no device {name}; it needs torch_npu and an NPU")
        return torch.device("npu", index)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        others = ", or npu or npu:N" if takes_npu else ""
        raise ValueError(f"the device must be cpu, cuda or cuda:N{others}, not {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch finds no device {name}")
    return device


def synchronize(device: torch.device) -> None:
    """Waits for the current device of that type."""
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()


def cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    if device.type == "npu":
        properties = torch.npu.get_device_properties(device)
        return int(getattr(properties, "L2_cache_size", 0) or _NPU_CACHE)
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(file.read_text().strip().rstrip("K")) << 10 for file in files]
    return min(max(sizes, default=_LARGEST_CPU_CACHE), _LARGEST_CPU_CACHE)


def instruction_set() -> str:
    return os.environ.get("TREADLE_CPU_ISA") or torch.backends.cpu.get_cpu_capability().lower()


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        return str(getattr(torch, device.type).get_device_name(device.index))
    name = platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name}, {torch.get_num_threads()} threads, {instruction_set()}"


def environment(device: torch.device, libraries: dict[str, str]) -> Environment:
    """`libraries` holds the versions of what runs beside Treadle and PyTorch."""
    return Environment(
        device=device.type,
        hardware=describe(device),
        instruction_set=instruction_set() if device.type == "cpu" else "",
        date=datetime.date.today().isoformat(),
        versions={
            "treadle": treadle.__version__,
            "torch": str(torch.__version__),
            **libraries,
            "python": platform.python_version(),
        },
    )

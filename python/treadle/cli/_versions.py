"""The versions and settings that a bug report needs. Reading them loads no driver."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import treadle

_PACKAGES = ("torch", "torch_npu", "transformers", "numpy", "triton", "vllm")
_ASCEND_ROOT = Path("/usr/local/Ascend")
_VARIABLES = re.compile(
    "TREADLE_.*|(ASCEND|ATB)_HOME_PATH|ASCEND_RT_VISIBLE_DEVICES|(ASCEND|CUDA)_LAUNCH_BLOCKING"
    "|TASK_QUEUE_ENABLE|OMP_NUM_THREADS"
)


def _version_in(path: Path) -> str | None:
    """Huawei's files also name the account that installed them, so only one line is read."""
    with contextlib.suppress(OSError):
        text = path.read_text(errors="replace")
        if found := re.search(r"^version\s*=\s*(\S+)", text, re.IGNORECASE | re.MULTILINE):
            return found[1]
    return None


def _ascend() -> Iterator[tuple[str, str]]:
    files = {
        f"Ascend {part}": _ASCEND_ROOT / part / "version.info" for part in ("driver", "firmware")
    }
    if home := os.environ.get("ASCEND_HOME_PATH"):
        for path in sorted(Path(home).glob(f"{platform.machine()}-linux/ascend_*_install.info")):
            files[f"CANN {path.stem.removeprefix('ascend_').removesuffix('_install')}"] = path
        files |= {f"CANN {part}": Path(home, part, "version.info") for part in ("compiler", "opp")}
    found = {name: version for name, path in files.items() if (version := _version_in(path))}
    if home and not any(name.startswith("CANN") for name in found):
        found["CANN"] = "no version found under ASCEND_HOME_PATH"
    yield from found.items()


def _entries() -> Iterator[tuple[str, str]]:
    yield "treadle", treadle.__version__
    yield "Python", platform.python_version()
    with contextlib.suppress(OSError):
        yield "distribution", platform.freedesktop_os_release()["PRETTY_NAME"]
    yield "system", platform.platform()
    for name in _PACKAGES:
        try:
            yield name, importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            yield name, "not installed"
    yield from _ascend()


def describe() -> str:
    lines = [f"{name:16} {version}" for name, version in _entries()]
    lines += [
        f"{name}={os.environ[name]}" for name in sorted(os.environ) if _VARIABLES.fullmatch(name)
    ]
    return "\n".join(lines)

"""Runs clang-tidy on every C, C++ and CUDA file, or on the folders that are named.

Most of a file's time goes to its headers, so a folder's files are read as one unit.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ASCEND_TOOLS = Path(os.environ.get("TREADLE_ASCEND_TOOLS", ROOT / "build/ascend-tools"))
SOURCES = ("*.c", "*.cc", "*.cu")
HEADERS = ("*.h", "*.hpp", "*.cuh")
# These define what their neighbours define too, or need flags of their own.
APART = (
    "*.c",
    "*.cu",
    "*_fuzzer.cc",
    "tests/ascend/declarations.cc",
    "tests/ascend/kernels/checke*_*",
)
# These are read as one unit with the folder above.
JOINED = ("aclnn", "composite", "families", "onednn", "reference")
# GCC has these headers, and clang-tidy's wheel does not.
MISSING_HEADERS = {
    "omp.h": """int omp_get_max_threads(), omp_get_num_procs(), omp_get_num_threads();
        int omp_get_thread_num(), omp_in_parallel(); void omp_set_num_threads(int);""",
    "stdfloat": "namespace std { using bfloat16_t = __bf16; }",
}


def package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"clang-tidy needs the headers of the Python package {name}")
    return Path(spec.submodule_search_locations[0])


def cuda_home() -> Path:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        sys.exit("clang-tidy needs the CUDA toolkit's headers, but nvcc is not on the PATH")
    return Path(nvcc).resolve().parents[1]


def flag_sets(source: str, scratch: Path) -> list[list[str]]:
    """A file that is built in several ways is read in each."""
    flags = [f"-I{ROOT / name}" for name in ("include", "src", "tests", "python", "examples")]
    flags += ["-std=c11" if source.endswith(".c") else "-std=c++20", '-DTREADLE_VERSION="0"']
    flags += ["-DTREADLE_MODULE_DEVICE=TREADLE_DEVICE_CPU", f"-isystem{scratch}"]
    if "ascend" in source:
        target = "Ascend950" if "Ascend950" in source else "Ascend910"
        flags += [f"-I{scratch / target}", f"-I{ROOT}/tests/ascend/stand_in/atb/include"]
        flags += ["-DTREADLE_HAS_ASCEND_KERNELS", "-DTREADLE_HAS_GENERATED_KERNELS"]
    if source == "tests/ascend/declarations.cc":
        include = ASCEND_TOOLS / "torch_npu/include"
        return [[*flags[:6], f"-isystem{include}", f"-isystem{include}/third_party/acl/inc"]]
    if source.startswith("tests/ascend/imitation/"):
        flags += [f"-isystem{package('torch')}/include"]
    if fnmatch(source, "src/backends/ascend/native/kernels/*"):
        return [[*flags, "-D__DAV_VEC__", f"-I{ROOT}/tests/ascend/kernels/cxx17"]]
    if fnmatch(source, "tests/ascend/kernels/checke*_*"):
        flags += ["-std=c++23", f"-isystem{ASCEND_TOOLS}/include", "-D__STDCPP_BFLOAT16_T__"]
        simulator = [*flags, "-D__CPU_SIM", "-DPTO_CPU_SIM_ENABLE_BF16"]
        templates = [*flags, "-D__COSTMODEL", "-D__NPU_ARCH__=2201", "-DPTO_COMM_NOT_SUPPORTED"]
        return [simulator] if source.endswith("_test.cc") else [simulator, templates]
    if source.startswith("src/backends/cpu/native/"):
        return [[*flags, f"-DTREADLE_ISA_{isa}"] for isa in ("BASELINE", "AVX2", "AVX512")]
    if source.startswith("src/backends/cpu/"):
        flags += ["-fopenmp", '-DTREADLE_ONEDNN_FOLDER=""']
    if source.startswith(("src/backends/cuda/", "examples/generate/")):
        include = cuda_home() / "include"
        flags += [f"-isystem{include}", f"-isystem{include}/cccl", "-DGENERATE_WITH_CUDA"]
    if source.endswith(".cu"):
        flags += ["-xcuda", "--cuda-host-only", f"--cuda-path={cuda_home()}", "-nocudalib"]
        flags += ["-Wno-unknown-cuda-version"]
    if source.startswith("python/"):
        flags += [f"-isystem{package(name)}/include" for name in ("nanobind", "tvm_ffi")]
        flags += [f"-isystem{sysconfig.get_path('include')}"]
    return [flags]


def tracked(patterns: tuple[str, ...]) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return sorted(name for name in names if (ROOT / name).exists())


def unit_of(source: str) -> str:
    if any(fnmatch(source, pattern) for pattern in APART):
        return source
    folder = Path(source).parent
    return f"{folder.parent if folder.name in JOINED else folder}/*{Path(source).suffix}"


def check(sources: list[str], flags: list[str], scratch: Path) -> tuple[str, set[Path]]:
    """Returns the findings, and the files that were read."""
    with tempfile.NamedTemporaryFile("w", suffix=Path(sources[0]).suffix, dir=scratch) as unit:
        unit.writelines(f'#include "{ROOT / source}"  // NOLINT\n' for source in sources)
        unit.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", unit.name]
        result = subprocess.run([*command, "--", "-H", *flags], capture_output=True, text=True)
    read = {Path(name) for name in re.findall(r"^\.+ (.*)$", result.stderr, re.MULTILINE)}
    if result.returncode == 0:
        return "", read
    return result.stdout or f"clang-tidy failed on {sources}:\n{result.stderr[-2000:]}", read


def stage(scratch: Path) -> None:
    for target in (ROOT / "src/backends/ascend/targets").iterdir():
        shutil.copytree(target, scratch / target.name / "backends/ascend")
    for name, text in MISSING_HEADERS.items():
        (scratch / name).write_text(text)


def main() -> int:
    folders = tuple(sys.argv[1:])
    units = defaultdict(list)
    for source in tracked(SOURCES):
        if not folders or source.startswith(folders):
            units[unit_of(source)].append(source)
    workers = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(workers) as pool:
        scratch = Path(name)
        stage(scratch)
        jobs = [
            pool.submit(check, sources, flags, scratch)
            for sources in units.values()
            for flags in flag_sets(sources[0], scratch)
        ]
        results = [job.result() for job in jobs]
    findings = [text for text, _ in results if text]
    if not folders:
        read = {path for _, paths in results for path in paths}
        unread = [name for name in tracked(HEADERS) if ROOT / name not in read]
        findings += [f"{name}: no source includes it" for name in unread if "/targets/" not in name]
    print(*findings, f"clang-tidy: {len(results)} units, {len(findings)} with findings", sep="\n")
    return 1 if findings or not results else 0


if __name__ == "__main__":
    sys.exit(main())

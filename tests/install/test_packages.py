"""Installs each kind of package into a new environment, far from the checkout.

These download two versions of PyTorch and build Treadle thrice more: see `make test-packages`.
"""

import platform
import re
import shlex
import shutil
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from commands import ROOT, run

OLDEST = ["torch==2.11.*", "transformers==5.17.*"]
CURRENT = [f"{name}=={version(name)}" for name in ("torch", "transformers")]
HAS_NVCC = shutil.which("nvcc") is not None
CPU_ONLY = "-DWITH_NVIDIA=OFF -DWITH_ASCEND=OFF -DTREADLE_WERROR=ON"
OWN_PYTHON = f"3.{min(sys.version_info.minor, 12)}"
PORTABLE_WORK = ROOT / "build/wheels"
SHARES_THREADS = """
import os
def call_treadle():
    import numpy, treadle
    treadle.rms_norm(numpy.ones((512, 4096), numpy.float32), None)
def call_torch():
    import torch
    torch.ones(512, 4096).sum()
{}()
threads = len(os.listdir("/proc/self/task"))
{}()
copies = {{line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}}
print(len(copies), threads, len(os.listdir("/proc/self/task")))
"""


class Environment:
    def __init__(self, folder, *requirements, python=sys.executable):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.run(python, "-m", "venv", "--without-pip", folder / "venv")
        # It installs PyTorch in a tenth of pip's time.
        self.run(sys.executable, "-m", "uv", "pip", "install", "-p", self.python, *requirements)

    def run(self, *command, **variables):
        return run(*command, cwd=self.folder, PYTHONPATH=None, LD_LIBRARY_PATH=None, **variables)

    def install(self, package, **variables):
        pip = [sys.executable, "-m", "pip", "--python", self.python, "install"]
        # With this build folder and ccache's base, a compiler cache knows the files again.
        options = ["--force-reinstall", "--no-cache-dir", "-Cbuild-dir=build/release"]
        self.run(
            *pip, *options, package, TMPDIR=self.folder, CCACHE_BASEDIR=self.folder, **variables
        )

    def treadle(self, *words):
        return self.run(self.folder / "venv/bin/treadle", *words)

    def check_without_torch(self):
        code = "import numpy, treadle; print(treadle.rms_norm(numpy.float32([-2, 2]), None, eps=0))"
        assert self.run(self.python, "-c", code) == "[-1.  1.]\n"
        assert " passed, 0 failed" in self.treadle("selftest", "--quick")

    def check_demo(self, model):
        assert f" in {self.folder}" in self.treadle("info")
        assert "Greedy tokens: all equal" in self.treadle("demo", "--model", model, "--tokens", 4)


def build(kind, folder, *options):
    run(sys.executable, "-m", "build", kind, "--no-isolation", "--outdir", folder, *options, ROOT)
    (package,) = folder.iterdir()
    return package


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It comes from the folder of `make build`, with every back end that that has."""
    return build("--wheel", tmp_path_factory.mktemp("wheel"), "-Cbuild-dir=build/release")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build("--sdist", tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """Portable wheels for the CPU, by version of Python: this one's, and the stable ABI's."""
    if shutil.which("micromamba") is None:
        pytest.skip("needs micromamba")
    folder = tmp_path_factory.mktemp("portable")
    versions = sorted({OWN_PYTHON, "3.12"})
    run(ROOT / "wheels/build.sh", *versions, CMAKE_ARGS="-DWITH_NVIDIA=OFF", WHEEL_DIR=folder)
    return dict(zip(versions, sorted(folder.iterdir()), strict=True))


@pytest.fixture(scope="module")
def portable_prefix(portable, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    zipfile.ZipFile(portable["3.12"]).extractall(folder)
    (folder / "treadle/bin/treadle-selftest").chmod(0o755)
    return folder / "treadle"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.Qwen3Config(vocab_size=256, **sizes)
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("current"), *CURRENT)
    yield environment
    shutil.rmtree(environment.folder)


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("oldest"), *OLDEST)
    yield environment
    shutil.rmtree(environment.folder)


def test_the_wheel_has_types_and_headers_and_no_tests(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    for name in "py.typed", "_native.pyi", "include/treadle/treadle.h", "bin/treadle-selftest":
        assert f"treadle/{name}" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert not [name for name in names if "test" in name.replace("selftest", "")]
    libraries = {Path(name).name for name in names if ".so" in Path(name).suffixes}
    assert not [name for name in libraries if not name.startswith(("libtreadle", "_native"))]


def test_the_wheel_needs_nothing_of_this_checkout_or_of_torch(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    binaries = [*tmp_path.rglob("*.so"), tmp_path / "treadle/bin/treadle-selftest"]
    dynamic = run("readelf", "--dynamic", *binaries)
    assert "[libtreadle.so]" in dynamic
    for unwanted in str(ROOT), "libtorch", "libcuda", "libcublas", "libdnnl":
        assert unwanted not in dynamic


def test_the_sdist_holds_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        paths = [Path(*Path(name).parts[1:]) for name in archive.getnames()]
    assert Path("CMakeLists.txt") in paths
    assert not [path for path in paths if path.suffix == ".so" or path.parts[0] == "build"]


def test_the_wheel_works_without_torch(wheel, tmp_path):
    Environment(tmp_path, wheel, "numpy").check_without_torch()


@pytest.mark.parametrize("versions", ["current", "oldest"])
def test_one_wheel_serves_two_versions_of_torch(request, versions, wheel, model):
    environment = request.getfixturevalue(versions)
    environment.install(wheel)
    environment.check_demo(model)


@pytest.mark.skipif(not HAS_NVCC or torch.cuda.is_available(), reason="needs nvcc, and no GPU")
def test_a_cuda_wheel_says_that_the_driver_is_missing(wheel, current):
    if "treadle/lib/libtreadle_cuda.so" not in zipfile.ZipFile(wheel).namelist():
        pytest.skip("it was built with WITH_NVIDIA=OFF")
    current.install(wheel)
    (line,) = [line for line in current.treadle("info").splitlines() if line.startswith("cuda")]
    assert "driver" in line or "no CUDA-capable device" in line


def test_the_sdist_installs(sdist, current, model):
    current.install(sdist, CMAKE_ARGS=CPU_ONLY)
    current.check_demo(model)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs(current, model):
    current.install(f"git+{ROOT.as_uri()}", CMAKE_ARGS=CPU_ONLY)
    current.check_demo(model)


def test_the_portable_wheel_works_on_a_later_python(portable, tmp_path):
    assert portable["3.12"].stem.endswith(f"-cp312-abi3-manylinux_2_28_{platform.machine()}")
    run("micromamba", "create", "-y", "-p", tmp_path / "3.13", "-c", "conda-forge", "python=3.13")
    python = tmp_path / "3.13/bin/python"
    Environment(tmp_path, portable["3.12"], "numpy", python=python).check_without_torch()


def test_the_portable_wheel_searches_no_folder_of_this_machine(portable_prefix):
    binaries = [*portable_prefix.rglob("*.so*"), portable_prefix / "bin/treadle-selftest"]
    run_paths = re.findall(r"path: \[(.*)\]", run("readelf", "--dynamic", *binaries))
    assert all(folder.startswith("$ORIGIN") for folder in ":".join(run_paths).split(":"))
    assert bytes(PORTABLE_WORK) not in (portable_prefix / "lib/libtreadle_cpu.so").read_bytes()


def test_the_portable_wheel_runs_on_glibc_2_28_with_no_libstdcxx_or_openmp(portable_prefix):
    (glibc,) = PORTABLE_WORK.glob("tools/*/sysroot/lib64")
    (loader,) = glibc.glob("ld-linux*")
    unwinder = shutil.copy(PORTABLE_WORK / "tools/lib/libgcc_s.so.1", portable_prefix.parent)
    only_these = ["--inhibit-cache", "--library-path", f"{glibc}:{Path(unwinder).parent}"]
    output = run(loader, *only_these, portable_prefix / "bin/treadle-selftest", "--quick")
    assert re.search(r"\b[1-9]\d* passed, 0 failed", output)


def test_a_cpp_program_links_to_the_portable_wheel(portable_prefix, tmp_path):
    folder = portable_prefix / "lib/pkgconfig"
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "treadle", PKG_CONFIG_PATH=folder))
    source = ROOT / "tests/install/consumer/consumer.cc"
    run("c++", "-std=c++20", source, *flags, "-o", tmp_path / "program")
    assert run(tmp_path / "program", LD_LIBRARY_PATH=None) == "0.200 1.400 -1.000 1.000\n"


@pytest.mark.parametrize("versions", ["current", "oldest"])
def test_the_portable_wheel_shares_the_threads_of_torch(request, versions, portable):
    environment = request.getfixturevalue(versions)
    environment.install(portable[OWN_PYTHON])
    variables = {"OMP_NUM_THREADS": 2, "OPENBLAS_NUM_THREADS": 1}
    for order in ("call_treadle", "call_torch"), ("call_torch", "call_treadle"):
        code = SHARES_THREADS.format(*order)
        copies, before, after = environment.run(environment.python, "-c", code, **variables).split()
        assert (copies, after) == ("1", before)

import shlex
from importlib.metadata import version

import pytest
from commands import ROOT, WARNINGS, build_project, prefix, run

import treadle

NORMALISED = "0.200 1.400 -1.000 1.000\n"


def pkg_config(*options):
    return run("pkg-config", *options, "treadle", PKG_CONFIG_PATH=prefix() / "lib/pkgconfig")


def test_find_package_serves_c(tmp_path):
    output = run(build_project("examples/c", tmp_path) / "normalise")
    assert output.startswith(NORMALISED + "refused: rms_norm: out has shape [1, 4]")


def test_find_package_serves_cpp(tmp_path):
    assert run(build_project("tests/install/consumer", tmp_path) / "consumer") == NORMALISED


@pytest.mark.parametrize(
    ("compiler", "standard", "source"),
    [
        ("cc", "c11", "examples/c/normalise.c"),
        ("c++", "c++20", "tests/install/consumer/consumer.cc"),
    ],
)
def test_pkg_config(tmp_path, compiler, standard, source):
    flags = shlex.split(pkg_config("--cflags", "--libs"))
    run(compiler, f"-std={standard}", *WARNINGS, ROOT / source, *flags, "-o", tmp_path / "program")
    assert run(tmp_path / "program", LD_LIBRARY_PATH=None).startswith(NORMALISED)


def test_pkg_config_gives_the_version():
    assert pkg_config("--modversion").strip() == treadle.__version__ == version("treadle")


@pytest.mark.parametrize(
    ("wanted", "is_found"),
    [("0.1", True), ("0.2", True), ("0.2.0 EXACT", True), ("0.3", False), ("1", False)],
)
def test_find_package_serves_this_version_and_earlier_ones(tmp_path, wanted, is_found):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(consumer C)\n"
        f"find_package(treadle {wanted} REQUIRED)\n"
    )
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix()}"]
    output = run(*command, succeeds=is_found)
    assert is_found or f"version: {treadle.__version__}" in output


def test_the_library_has_the_name_that_programs_of_earlier_releases_ask_for():
    assert "soname: [libtreadle.so]" in run("readelf", "--dynamic", prefix() / "lib/libtreadle.so")


def test_every_c_header_stands_alone():
    headers = sorted((prefix() / "include/treadle").rglob("*.h"))
    assert len(headers) == len(list((ROOT / "include").rglob("*.h")))
    run("cc", "-std=c11", *WARNINGS, "-fsyntax-only", f"-I{prefix()}/include", "-xc", *headers)

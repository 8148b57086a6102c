"""Runs programs as a user of the installed package would."""

import os
import subprocess
from pathlib import Path

import treadle

ROOT = Path(__file__).resolve().parents[2]
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*command, succeeds=True, cwd=None, **variables):
    """Returns the output, or the error output of a command that must fail with status 1."""
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    result = subprocess.run(
        list(map(str, command)), capture_output=True, errors="replace", cwd=cwd, env=environment
    )
    assert result.returncode == (0 if succeeds else 1), result.stdout + result.stderr
    return result.stdout if succeeds else result.stderr


def prefix():
    """The package's folder. An editable install has two, and this is the built one."""
    folders = [folder for folder in map(Path, treadle.__path__) if (folder / "lib/cmake").is_dir()]
    assert folders, f"{treadle.__path__} holds no CMake package: install Treadle with pip"
    return folders[0]


def build_project(source, folder):
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(WARNINGS)}" for language in ("C", "CXX")]
    # Without optimisation they compile in half the time.
    options = [f"-DCMAKE_PREFIX_PATH={prefix()}", "-DCMAKE_BUILD_TYPE=None", *flags]
    run("cmake", "-S", ROOT / source, "-B", folder, *options)
    run("cmake", "--build", folder)
    return folder

"""Compiles Triton source for Ascend's vector cores. It needs no NPU.

Packages take a kernel as far as HIVM. Only the last step, CANN's hivmc, must be on the PATH.
"""

import importlib.metadata
import os
import re
import subprocess
import tempfile
from pathlib import Path

from triton._C.libtriton import ir
from triton.backends.ascend import compiler as triton_ascend
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from generators.source import load_function
from generators.spec import Binary, Program

# The kernels use one vector core each, and those are alike within a generation.
CHIPS = {"Ascend910": "Ascend910B4", "Ascend950": "Ascend950PR_9579"}


class CompileError(Exception):
    pass


def check_entry(lowered: str, program: Program) -> None:
    """Requires the argument block and the launch that ninetoothed/device.cc makes."""
    entry = re.search(
        rf"func\.func @{program.function}\((.*)\) attributes (.*hacc\.entry.*)", lowered
    )
    if entry is None:
        raise CompileError("the lowered kernel has no entry")
    # memref<?xf16, ...> is a pointer, which Triton writes as *fp16.
    found = [
        ("*" if pointer else "") + re.sub("^f", "fp", kind)
        for pointer, kind in re.findall(r"%arg\d+: (memref<\?x)?(\w+)", entry[1])
    ]
    expected = ["i64", "*i8", "*i8", *program.types.values(), "i32", "i32", "i32"]
    if found != expected:
        raise CompileError(f"the lowered kernel takes {found}, but the launcher passes {expected}")
    if "func_core_type<AIV>" not in entry[2] or re.search("_infer_(workspace|sync_block)", lowered):
        raise CompileError("the lowered kernel needs more than a vector core")


class Compiler:
    makes_extra_variants = False

    def __init__(self, platform: str) -> None:
        if platform not in CHIPS:
            raise ValueError(f"platform {platform!r} is not one of {', '.join(CHIPS)}")
        self._chip = CHIPS[platform]
        self.architecture = int(platform.removeprefix("Ascend"))
        self._is_950 = self.architecture == 950

    def rewrite(self, source: str) -> str:
        return source

    def compile(self, program: Program) -> Binary:
        try:
            with tempfile.TemporaryDirectory() as folder:
                image = self._to_binary(program, self._to_linalg(program), Path(folder))
        except CompileError as error:
            return Binary(failure=str(error))
        return Binary(image, program.function)

    def _to_linalg(self, program: Program) -> str:
        backend = triton_ascend.AscendBackend(GPUTarget("npu", self._chip, 0))
        options = backend.parse_options(
            {"compile_on_910_95": self._is_950, "enable_select_analysis": self._is_950}
        )
        metadata = dict(vars(options))
        context = ir.context()
        ir.load_dialects(context)
        types = {parameter.name: kind for parameter, kind in program.types.items()}
        source = ASTSource(load_function(program), types, dict(program.constants))
        module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
        module = triton_ascend.make_ttir(module, metadata, options)
        try:
            linalg = triton_ascend.ttir_to_linalg(module, metadata, options, named_ops=True)
        except subprocess.CalledProcessError as error:
            raise _failed("triton-adapter-opt", error.returncode, error.stderr.decode()) from None
        return re.sub(r', mix_mode = "\w+"', "", linalg)

    def _to_binary(self, program: Program, linalg: str, folder: Path) -> bytes:
        tools = importlib.metadata.distribution("ascendnpu-ir").locate_file("ascendnpuir/bin")
        (folder / "kernel.mlir").write_text(linalg)
        command = [
            "bishengir-compile",
            "kernel.mlir",
            f"--target={self._chip}",
            f"--enable-auto-multi-buffer={not self._is_950}",
            f"--enable-auto-bind-sub-block={not self._is_950}",
            "--enable-hfusion-compile=true",
            "--enable-hivm-compile=true",
            "--enable-triton-kernel-compile=true",
            f"--save-temps={folder}",
            "-o",
            str(folder / "kernel"),
        ]
        environment = os.environ | {"PATH": f"{tools}:{os.environ.get('PATH', os.defpath)}"}
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        lowered, binary = folder / "module.hivm.opt.mlir", folder / "kernel.o"
        if lowered.exists():
            check_entry(lowered.read_text(), program)
            if result.returncode == 0 and binary.exists():
                return binary.read_bytes()
            if missing := re.search(r"Cannot find (hivmc\S*)", result.stderr):
                raise CompileError(
                    f"it was lowered, but the build did not find CANN's {missing[1]}"
                )
        raise _failed(command[0], result.returncode, result.stderr)


def _failed(tool: str, status: int, log: str) -> CompileError:
    causes = re.findall(r"error: (.*)", log) or log.strip().splitlines()[-1:] or ["no message"]
    return CompileError(f"{tool} failed on it with status {status}: {causes[0][:200]}")

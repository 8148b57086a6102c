"""Runs the real tables and launcher on the CPU, with Triton's interpreter as the device."""

import ast
import ctypes
import os
import shutil
import struct
import subprocess
from pathlib import Path

import torch
from generators.build import programs
from generators.source import load_function
from generators.spec import Binary, find_kernels
from generators.table import Entry, render

import treadle

ROOT = Path(__file__).resolve().parents[2]
DTYPES = {"*fp32": torch.float32, "*fp16": torch.float16, "*bf16": torch.bfloat16}
LEFT_OUT = "swiglu_fp16_bf16_fp32_r4_b1024"


class Compiler:
    makes_extra_variants = True

    def rewrite(self, source):
        """Avoids two faults of the interpreter."""
        module = ast.parse(source)
        for node in ast.walk(module):
            # It takes an integer for the bits of a bf16 value.
            if isinstance(node, ast.keyword) and node.arg == "other":
                node.value = ast.Constant(float(node.value.value))
            # It widens a scalar comparison to an integer, and then rejects that mask.
            if isinstance(node, ast.keyword) and node.arg == "mask":
                node.value = ast.Compare(node.value, [ast.NotEq()], [ast.Constant(0)])
        return ast.unparse(module)


def decode(kind, raw):
    if kind == "fp32":
        return struct.unpack("f", raw[:4])[0]
    (integer,) = struct.unpack("q", raw)
    if kind == "i64":
        return integer
    # The interpreter takes a tensor's address, and pays no heed to its size.
    dtype = DTYPES[kind]
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(integer), dtype=dtype)


class InterpretedDevice:
    def __init__(self, folder):
        self.launched = []
        self.errors = []
        self._programs = {}
        self._functions = {}
        for op, kernel in find_kernels().items():
            entries = []
            for program in programs(op, kernel, Compiler(), folder):
                self._programs[program.name] = program
                failure = 'the "compiler" crashed' if program.name == LEFT_OUT else ""
                entries.append(Entry(program, 0, Binary(failure=failure)))
            (folder / f"{op}.cc").write_text(render(op, kernel, entries))

        plugin = self._build(folder)
        treadle.load_plugin(str(plugin))
        library = ctypes.CDLL(str(plugin))
        self.architecture = ctypes.c_int.in_dll(library, "chip_architecture")
        signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)
        self._callback = signature(self._launch)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(library, "on_launch").value = address

    @staticmethod
    def _build(folder):
        plugin = folder / "libinterpreted.so"
        sources = [
            *folder.glob("*.cc"),
            ROOT / "src/backends/common/generated/launcher.cc",
            Path(__file__).with_name("interpreted_device.cc"),
        ]
        compiler = shutil.which(os.environ.get("CXX", "c++"))
        flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden"]
        libraries = Path(treadle._native.__file__).with_name("lib")
        paths = [f"-I{ROOT / 'src'}", f"-I{ROOT / 'include'}", f"-L{libraries}"]
        subprocess.run([compiler, *flags, *paths, *sources, "-ltreadle", "-o", plugin], check=True)
        return plugin

    def _launch(self, name, values, count):
        # An exception cannot pass through the library.
        try:
            program = self._programs[name.decode()]
            self.launched.append(program.name)
            arguments = dict(program.constants)
            for index, (parameter, kind) in enumerate(program.types.items()):
                raw = ctypes.string_at(values + 8 * index, 8)
                arguments[parameter.name] = decode(kind, raw)
                if struct.unpack("q", raw)[0] % program.divisors.get(parameter.name, 1):
                    raise ValueError(f"{parameter.name} is not the multiple that {name} assumes")
            if program.source not in self._functions:
                self._functions[program.source] = load_function(program)
            self._functions[program.source][(count,)](**arguments)
        except Exception as error:
            self.errors.append(error)

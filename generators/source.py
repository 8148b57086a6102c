"""Turns a kernel into Triton source, with NineToothed's code generator.

That generator is an internal interface, which is why the requirements pin its version.
"""

import ast
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from ninetoothed import Symbol, Tensor
from ninetoothed.generation import CodeGenerator

from generators.simplify import Simplifier
from generators.spec import ITEM_SIZES, VECTOR_BYTES, Kernel, Parameter, Program, Variant

FIRST_PROGRAM = Parameter("first_program", "FirstProgram")
_PROGRAM_ID = "triton.language.program_id(0)"


def _code_generator() -> CodeGenerator:
    # Only the constructor asks for a device, and it makes do with no properties.
    driver = SimpleNamespace(
        get_current_device=lambda: 0, utils=SimpleNamespace(get_device_properties=lambda _: {})
    )
    with mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=driver)):
        return CodeGenerator()


class Source:
    """A kernel's Triton source for one rank and block size."""

    def __init__(
        self,
        op: str,
        kernel: Kernel,
        rank: int,
        block: int,
        folder: Path,
        rewrite: Callable[[str], str],
    ) -> None:
        self._op = op
        self._kernel = kernel
        self._rank = rank
        self._path = folder / f"{op}_r{rank}_b{block}.py"
        self._known = [FIRST_PROGRAM]
        arguments = (*kernel.arrangement(block, *self._tensors()), *self._reals())
        names = (*kernel.tensors, *kernel.reals)
        kernel.application.__annotations__ = dict(zip(names, arguments, strict=True))

        generator = _code_generator()
        generated = Path(generator(kernel.application, "torch", op, 1, 1, None, False))
        # A launch holds only so many programs, and Triton numbers them in 32 bits.
        text = generated.read_text().replace(_PROGRAM_ID, f"{FIRST_PROGRAM.name} + {_PROGRAM_ID}")
        module = ast.parse(text)
        module.body.pop()  # The launch function, which needs torch.
        simplifier = Simplifier(p.name for p in self._known if p.role not in ("Pointer", "Real"))
        simplifier.visit(module)
        function = next(node for node in module.body if isinstance(node, ast.FunctionDef))
        function.args.args.append(ast.arg(FIRST_PROGRAM.name))
        self._path.write_text(rewrite(ast.unparse(module)) + "\n")

        by_name = {parameter.name: parameter for parameter in self._known}
        self._parameters = [by_name[argument.arg] for argument in function.args.args]
        self._grid = ast.unparse(simplifier.visit(generator.raw_grid.body.elts[0]))

    def _tensors(self) -> list[Tensor]:
        extents = [f"extent_{axis}" for axis in range(self._rank)]
        self._known += [Parameter(name, "Extent", axis=axis) for axis, name in enumerate(extents)]
        tensors = []
        for member, (name, operand) in enumerate(self._kernel.tensors.items()):
            shape = [f"{name}_length"] if operand.is_vector else extents
            tensor = Tensor(
                shape=[Symbol(size) for size in shape], name=name, other=operand.padding
            )
            self._known.append(Parameter(tensor.pointer_string(), "Pointer", member))
            if operand.is_vector:
                self._known.append(Parameter(shape[0], "Length", member))
            for axis in range(len(shape)):
                role = "Step" if axis == len(shape) - 1 else "Stride"
                self._known.append(Parameter(tensor.stride_string(axis), role, member, axis))
            tensors.append(tensor)
        return tensors

    def _reals(self) -> list[Tensor]:
        reals = [Tensor(0, name=name) for name in self._kernel.reals]
        self._known += [Parameter(real.name, "Real", member) for member, real in enumerate(reals)]
        return reals

    def specialise(self, variant: Variant) -> Program:
        operands = list(self._kernel.tensors.values())
        types, constants, divisors = {}, {}, {}
        for parameter in self._parameters:
            name, role, dtype = parameter.name, parameter.role, variant.dtypes[0]
            if role == "Step" and not (
                variant.has_vector_steps and operands[parameter.member].is_vector
            ):
                constants[name] = 1
            elif role == "Real":
                types[parameter] = "fp32"
            elif role == "Pointer":
                types[parameter] = f"*{variant.dtypes[parameter.member]}"
                divisors[name] = VECTOR_BYTES
            else:
                types[parameter] = "i64"
                is_width = role == "Extent" and parameter.axis == variant.rank - 1
                if is_width or role in ("Stride", "Length"):
                    divisors[name] = VECTOR_BYTES // ITEM_SIZES[dtype]
        return Program(
            name=f"{self._op}_{variant.label}",
            variant=variant,
            source=self._path,
            function=self._op,
            types=types,
            constants=constants,
            divisors=divisors if variant.is_aligned else {},
            grid=self._grid,
        )


def load_function(program: Program) -> Any:
    """Imports a program's function, as Triton's JITFunction."""
    spec = importlib.util.spec_from_file_location(program.source.stem, program.source)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {program.source}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, program.function)

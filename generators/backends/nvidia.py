"""Compiles Triton source to cubins. It needs no GPU and no driver."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from generators.source import load_function
from generators.spec import ITEM_SIZES, VECTOR_BYTES, Binary, Program

WARP = 32


class Compiler:
    makes_extra_variants = True

    def __init__(self, platform: str) -> None:
        if not platform.isdecimal() or int(platform) < 80:
            raise ValueError(f"platform {platform!r} is not a compute capability of 80 or more")
        self.architecture = int(platform)

    def rewrite(self, source: str) -> str:
        # Triton's own exponential is an approximation.
        exact = source.replace("triton.language.exp(", "libdevice.exp(")
        return f"from triton.language.extra import libdevice\n{exact}"

    def compile(self, program: Program) -> Binary:
        function = load_function(program)
        types = {parameter.name: kind for parameter, kind in program.types.items()}
        signature = {name: types.get(name, "constexpr") for name in function.arg_names}
        promises = {
            (function.arg_names.index(name),): [["tt.divisibility", divisor]]
            for name, divisor in program.divisors.items()
        }
        # A thread takes one vector of each block.
        block_bytes = program.variant.block * ITEM_SIZES[program.variant.dtypes[0]]
        warps = max(block_bytes // VECTOR_BYTES // WARP, 1)
        compiled = triton.compile(
            ASTSource(function, signature, dict(program.constants), promises),
            target=GPUTarget("cuda", self.architecture, WARP),
            options={"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True},
        )
        metadata = compiled.metadata
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise RuntimeError(f"{program.name} needs scratch memory, which the launcher lacks")
        return Binary(
            compiled.asm["cubin"], metadata.name, metadata.num_warps * WARP, metadata.shared
        )

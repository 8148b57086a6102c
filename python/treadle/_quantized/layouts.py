"""Reads one layer of a checkpoint, in each layout. It has N outputs and K inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle._native import UnsupportedError
from treadle._ops.quantized_weight import BLOCK
from treadle._quantized.packing import columns_of, pack, unpack, unpack_signed, words_for
from treadle._torch.plain import FLOAT_DTYPES

Config = Mapping[str, Any]

# The nibble of a word that holds each of its columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_FLOAT8 = torch.float8_e4m3fn


class Parts(NamedTuple):
    """The fields of a QuantizedWeight."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    group: int
    order: Tensor | None


class _Tensors:
    """Gives a layer's tensors, once they are what the layout says."""

    def __init__(self, layout: str, tensors: Mapping[str, Any]) -> None:
        self.layout, self._tensors = layout, tensors

    def __contains__(self, name: str) -> bool:
        return self._tensors.get(name) is not None

    def get(self, name: str, dtypes: Sequence[Any], shape: Sequence[int] | None = None) -> Tensor:
        if name not in self:
            raise ValueError(f"{self.layout}: {name} is missing; there are {sorted(self._tensors)}")
        tensor = self._tensors[name]
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{self.layout}: {name} is a {type(tensor).__name__}; expected a torch tensor"
            )
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise TypeError(f"{self.layout}: {name} has dtype {tensor.dtype}; expected {expected}")
        if shape is not None and list(tensor.shape) != list(shape):
            raise self.wrong_shape(name, list(shape))
        return tensor.detach()

    def matrix(self, name: str, *dtypes: Any) -> Tensor:
        tensor = self.get(name, dtypes)
        if tensor.ndim != 2 or tensor.numel() == 0:
            raise self.wrong_shape(name, "a matrix that is not empty")
        return tensor

    def wrong_shape(self, name: str, expected: object) -> ValueError:
        shape = list(self._tensors[name].shape)
        return ValueError(f"{self.layout}: {name} has shape {shape}; expected {expected}")

    def require(self, name: str, value: object, *known: object) -> None:
        if value not in known:
            expected = " or ".join(map(repr, known))
            raise UnsupportedError(f"{self.layout}: {name} is {value!r}; expected {expected}")


def _is_positive(size: object) -> bool:
    return type(size) is int and size > 0


def _group_size(tensors: _Tensors, config: Config, groups: int) -> int:
    """The number of groups does not tell their size, since the last may be short."""
    size: Any = config.get("group_size", config.get("q_group_size"))
    if size == -1 or (size is None and groups == 1):
        return 0
    if not _is_positive(size):
        raise ValueError(f"{tensors.layout}: group_size is {size!r}; expected -1 or a size")
    return size


def _block_size(tensors: _Tensors, name: str, size: Any) -> tuple[int, int]:
    # Early releases of compressed-tensors wrote "128x128".
    sizes = [int(each) for each in size.split("x")] if isinstance(size, str) else size
    if not isinstance(sizes, (list, tuple)) or len(sizes) != 2 or not all(map(_is_positive, sizes)):
        raise ValueError(f"{tensors.layout}: {name} is {size!r}; expected two sizes")
    return sizes[0], sizes[1]


def _table_shape(shape: Sequence[int], height: int, group: int) -> list[int]:
    """The shape of the scales, where each covers so many rows and columns. 0 means all."""
    return [-(-n // (size or n)) for n, size in zip(shape, (height, group), strict=True)]


def _table(tensors: _Tensors, name: str, dtypes: Sequence[Any], shape: list[int]) -> Tensor:
    """One value, or one for each row, may be stored without its axes of 1."""
    table = tensors.get(name, dtypes)
    if shape[1] == 1 and table.ndim < 2 and table.numel() == shape[0]:
        return table.reshape(shape)
    return tensors.get(name, dtypes, shape)


def _scales(tensors: _Tensors, name: str, shape: list[int]) -> Tensor:
    scale = _table(tensors, name, (*FLOAT_DTYPES, torch.float8_e8m0fnu), shape)
    return scale if scale.dtype in FLOAT_DTYPES else scale.float()


def _for_kernels(table: Tensor, height: int, rows: int) -> Tensor:
    """Kernels know scales of one row, and of 128."""
    return table if height in (1, BLOCK) else table.repeat_interleave(height or rows, 0)[:rows]


def _sorted_by_group(tensors: _Tensors, name: str, parts: Parts) -> Parts:
    """Makes each group's columns neighbours."""
    width = parts.codes.shape[1] * (8 if parts.codes.dtype == torch.int32 else 1)
    index = tensors.get(name, (torch.int32, torch.int64), [width]).long()
    in_turn = torch.arange(width, device=index.device) // (parts.group or width)
    # compressed-tensors saves -1 where it has found no order.
    if torch.equal(index, in_turn) or (name == "weight_g_idx" and (index == -1).all()):
        return parts
    groups, order = index.sort(stable=True)
    if not torch.equal(groups, in_turn):
        raise ValueError(
            f"{tensors.layout}: {name} does not give {parts.group or width} columns to each of "
            f"the {parts.scale.shape[1]} groups"
        )
    return parts._replace(codes=columns_of(parts.codes, order), order=order)


def _read_gptq(tensors: _Tensors, config: Config) -> Parts:
    bits = config.get("bits", 4)
    tensors.require("bits", bits, 4, 8)
    tensors.require("is_marlin_format", bool(config.get("is_marlin_format")), False)
    version = config.get("checkpoint_format") or config.get("format") or tensors.layout
    version = str(version).lower()
    # The quant_method of both versions is "gptq".
    tensors.require("checkpoint_format", version, *sorted({tensors.layout, "gptq_v2"}))
    words = tensors.matrix("qweight", torch.int32).t()
    rows, width = words.shape[0], words.shape[1] * 32 // bits
    group = _group_size(tensors, config, len(tensors.matrix("scales", *FLOAT_DTYPES)))
    _, groups = _table_shape((rows, width), 1, group)
    scale = tensors.get("scales", FLOAT_DTYPES, [groups, rows])
    zeros = tensors.get("qzeros", (torch.int32,), [groups, words_for(rows, bits)])
    if version == "gptq":
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour.
        zeros = (zeros.long() + _ONE_IN_EACH_CODE[bits]).int()
    codes = words.contiguous() if bits == 4 else unpack_signed(words, bits)
    parts = Parts(codes, scale.t(), unpack_signed(zeros, bits)[:, :rows].t(), group, None)
    is_reordered = config.get("desc_act") and not config.get("static_groups") and groups > 1
    if "g_idx" in tensors or is_reordered:
        return _sorted_by_group(tensors, "g_idx", parts)
    return parts


def _in_awq_order(nibbles: Tensor) -> Tensor:
    """[N, ...], of [..., N] as it is unpacked."""
    return nibbles.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).t()


def _read_awq(tensors: _Tensors, config: Config) -> Parts:
    tensors.require("bits", config.get("bits", config.get("w_bit", 4)), 4)
    version = config.get("version") or config.get("format") or "gemm"
    tensors.require("version", str(version).lower(), "gemm")
    words = tensors.matrix("qweight", torch.int32)
    rows, width = 8 * words.shape[1], words.shape[0]
    if width % 8:
        raise tensors.wrong_shape("qweight", "a multiple of 8 inputs")
    group = _group_size(tensors, config, len(tensors.matrix("scales", *FLOAT_DTYPES)))
    _, groups = _table_shape((rows, width), 1, group)
    scale = tensors.get("scales", FLOAT_DTYPES, [groups, rows])
    zeros = tensors.get("qzeros", (torch.int32,), [groups, rows // 8])
    codes = pack(_in_awq_order(unpack(words, 4)), 4)
    return Parts(codes, scale.t(), _in_awq_order(unpack_signed(zeros, 4)), group, None)


def _read_fp8(tensors: _Tensors, config: Config) -> Parts:
    codes = tensors.matrix("weight", _FLOAT8)
    name = "weight_scale" if "weight_scale" in tensors else "weight_scale_inv"
    stored = tensors.get(name, (*FLOAT_DTYPES, torch.float8_e8m0fnu))
    has_blocks = name == "weight_scale_inv" and stored.ndim == 2
    block = config.get("weight_block_size", (BLOCK, BLOCK) if has_blocks else None)
    if block is None:
        height, group = (0 if stored.numel() == 1 else 1), 0
    else:
        height, group = _block_size(tensors, "weight_block_size", block)
    scale = _scales(tensors, name, _table_shape(codes.shape, height, group))
    return Parts(codes, _for_kernels(scale, height, len(codes)), None, group, None)


def _compressed_codes(tensors: _Tensors, config: Config) -> tuple[Tensor, int, int]:
    """The codes, their bits, and K."""
    kind = config.get("type")
    if "weight_packed" not in tensors and ("weight" in tensors or kind == "float"):
        tensors.require("type", kind, "int", "float", None)
        dtypes = {"int": [torch.int8], "float": [_FLOAT8], None: [torch.int8, _FLOAT8]}[kind]
        # Narrower codes that are not packed take a byte each.
        codes = tensors.matrix("weight", *dtypes)
        return codes, 8, codes.shape[1]
    bits = config.get("num_bits", 4)
    tensors.require("the type of packed weights", kind or "int", "int")
    tensors.require("num_bits", bits, 4, 8)
    words = tensors.matrix("weight_packed", torch.int32)
    width = words.shape[1] * 32 // bits
    if "weight_shape" in tensors:
        rows, width = tensors.get("weight_shape", (torch.int32, torch.int64), [2]).tolist()
        tensors.get("weight_packed", (torch.int32,), [rows, words_for(width, bits)])
    if bits == 4 and width % 8:
        raise UnsupportedError(
            f"{tensors.layout}: weight_shape gives {width} inputs; int4 needs a multiple of 8"
        )
    return words if bits == 4 else unpack_signed(words, bits)[:, :width], bits, width


def _compressed_cell(tensors: _Tensors, config: Config, scale: Tensor) -> tuple[int, int]:
    """The rows and columns that a scale covers. 0 means all."""
    strategy = config.get("strategy")
    tensors.require("strategy", strategy, "tensor", "channel", "group", "block", None)
    if strategy == "block" or config.get("block_structure"):
        return _block_size(tensors, "block_structure", config.get("block_structure"))
    if strategy == "tensor" or (scale.numel() == 1 and not (strategy or config.get("group_size"))):
        return 0, 0
    if strategy == "channel":
        return 1, 0
    return 1, _group_size(tensors, config, scale.shape[1] if scale.ndim == 2 else 1)


def _compressed_zeros(tensors: _Tensors, bits: int, shape: list[int]) -> Tensor:
    name = "weight_zero_point"
    if tensors.get(name, (torch.int32, torch.int8)).dtype == torch.int8:
        return _table(tensors, name, (torch.int8,), shape)
    words = tensors.get(name, (torch.int32,), [words_for(shape[0], bits), shape[1]])
    return unpack_signed(words.t(), bits).t()[: shape[0]]


def _read_compressed_tensors(tensors: _Tensors, config: Config) -> Parts:
    if "config_groups" in config:
        schemes = list(config["config_groups"].values())
        if len(schemes) != 1:
            raise ValueError(
                f"{tensors.layout}: config_groups has {len(schemes)} schemes; expected one, or "
                "the `weights` of this layer's"
            )
        config = schemes[0]["weights"]
    codes, bits, width = _compressed_codes(tensors, config)
    rows = len(codes)
    height, group = _compressed_cell(tensors, config, tensors.get("weight_scale", FLOAT_DTYPES))
    shape = _table_shape((rows, width), height, group)
    scale, zeros = _scales(tensors, "weight_scale", shape), None
    # A symmetric scheme's zero points, which early releases saved, mean nothing.
    if not config.get("symmetric", "weight_zero_point" not in tensors):
        if codes.dtype == _FLOAT8:
            raise UnsupportedError(f"{tensors.layout}: FP8 weights cannot have a zero point")
        zeros = _for_kernels(_compressed_zeros(tensors, bits, shape), height, rows)
    parts = Parts(codes, _for_kernels(scale, height, rows), zeros, group, None)
    if "weight_g_idx" in tensors or config.get("actorder") in ("group", "dynamic", True):
        return _sorted_by_group(tensors, "weight_g_idx", parts)
    return parts


_READERS = {
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "gptq": _read_gptq,
    "gptq_v2": _read_gptq,
    "awq": _read_awq,
}


def read(layout: str, tensors: Mapping[str, Any], config: Config) -> Parts:
    if layout not in _READERS:
        raise ValueError(f"from_checkpoint: layout is {layout!r}; expected one of {[*_READERS]}")
    codes, scale, zeros, group, order = _READERS[layout](_Tensors(layout, tensors), config)
    # A symmetric GPTQ checkpoint has zero points too, and kernels are faster without.
    zeros = zeros.contiguous() if zeros is not None and zeros.any() else None
    return Parts(codes.contiguous(), scale.contiguous(), zeros, group, order)

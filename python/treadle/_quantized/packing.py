"""Unsigned codes of 4 or 8 bits in words of int32, lowest first, along the last axis."""

import torch
from torch import Tensor


def offset_of(bits: int) -> int:
    """What a signed code gains as it is stored."""
    return 1 << (bits - 1)


def words_for(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Returns uint8."""
    octets = words.contiguous().flatten().view(torch.uint8).view(words.shape[0], 4 * words.shape[1])
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Takes uint8, and fills each row's last word with zeros."""
    rows, words = codes.shape[0], words_for(codes.shape[1], bits)
    codes = torch.nn.functional.pad(codes, (0, words * 32 // bits - codes.shape[1]))
    octets = codes if bits == 8 else codes[:, ::2] | (codes[:, 1::2] << 4)
    return octets.flatten().view(torch.int32).view(rows, words)


def unpack_signed(words: Tensor, bits: int) -> Tensor:
    """Returns int8."""
    return (unpack(words, bits) - offset_of(bits)).view(torch.int8)


def pack_signed(codes: Tensor, bits: int) -> Tensor:
    """Takes int8."""
    return pack(codes.view(torch.uint8) + offset_of(bits), bits)


def columns_of(codes: Tensor, indices: Tensor) -> Tensor:
    """These columns of a weight's codes, in any format."""
    if codes.dtype == torch.int32:
        return pack(unpack(codes, 4)[:, indices], 4)
    return codes.view(torch.uint8)[:, indices].view(codes.dtype)

"""Tells tensors apart on their own device, as runtime/snapshot/fingerprint.h does on the CPU.

The launcher's probe has this file too, so it imports nothing of the package.
"""

from __future__ import annotations

import functools

import torch

_BLOCK_WORDS = 1024
_BLOCK_BYTES = 4 * _BLOCK_WORDS
_BLOCKS_AT_ONCE = 2048  # This bounds the device's memory for the products to 16 MB.
_ALL = 2**64 - 1


def _odd_factors(first: int, count: int, device: torch.device) -> torch.Tensor:
    """The runtime's `scramble` of each number from `first` on, in integers that wrap around."""
    numbers = torch.arange(first + 1, first + count + 1, dtype=torch.int64, device=device)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        numbers *= factor - 2**64
        numbers ^= (numbers >> 32) & 0xFFFFFFFF
    return numbers | 1


@functools.cache
def _factors(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of a block's words, and those of the first blocks."""
    return _odd_factors(0, _BLOCK_WORDS, device) & 0xFFFFFFFF, _odd_factors(0, 1 << 17, device)


def _sum_of(blocks: torch.Tensor, first: int) -> torch.Tensor:
    words = blocks.view(torch.int32).view(-1, _BLOCK_WORDS)
    of_words, of_blocks = _factors(blocks.device)
    of_blocks = of_blocks[first : first + len(words)]
    if len(of_blocks) < len(words):
        of_blocks = _odd_factors(first, len(words), blocks.device)
    return words.long().bitwise_and_(0xFFFFFFFF).mul_(of_words).sum(1).mul_(of_blocks).sum()


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """One int64 on the tensor's device, for which nothing waits. It goes by row-major order."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    if not len(flat):
        return torch.zeros((), dtype=torch.int64, device=flat.device)
    content = flat.as_strided([len(flat)], [1]).view(torch.uint8)
    total = torch.full((), len(content), dtype=torch.int64, device=flat.device)
    at_once = _BLOCKS_AT_ONCE * _BLOCK_BYTES
    for at in range(0, len(content), at_once):
        part = content[at : at + at_once]
        if len(part) % _BLOCK_BYTES or part.storage_offset() % 4:
            part = torch.nn.functional.pad(part, (0, -len(part) % _BLOCK_BYTES))
        total += _sum_of(part, at // _BLOCK_BYTES)
    return total

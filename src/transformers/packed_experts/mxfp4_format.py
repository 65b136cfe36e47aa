"""MXFP4 as gpt-oss's checkpoints have it: blocks of 32 four-bit floats that share a power of two."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .layout import CODES, Projection


BLOCK_SIZE = 32
SCALES = "_scales"


class Mxfp4:
    compute_dtype = None

    def empty(self, projection: Projection, device: torch.device | str) -> dict[str, Tensor]:
        blocks = (projection.experts, projection.outputs, projection.inputs // BLOCK_SIZE)
        return {
            CODES: torch.zeros(*blocks, BLOCK_SIZE // 2, dtype=torch.uint8, device=device),
            SCALES: torch.zeros(blocks, dtype=torch.uint8, device=device),
        }

    def unpack(self, rows: Mapping[str, Tensor], projection: Projection, dtype: torch.dtype) -> Tensor:
        pairs = rows[CODES]
        codes = torch.stack([pairs & 0x0F, pairs >> 4], dim=-1).flatten(-2)
        # A scale is the exponent of a bfloat16, in which the products are exact.
        scales = (rows[SCALES].to(torch.int16) << 7).view(torch.bfloat16)
        return _values_of(codes).mul_(scales.unsqueeze(-1)).flatten(-2).to(dtype)


def _values_of(codes: Tensor) -> Tensor:
    """
    A code has a sign, two bits of exponent and one of mantissa. In those places of a float16 they give its value over
    2 ** 14. A table of the values would need an index of four bytes for each code.
    """
    high_bytes = ((codes & 0b1000) << 4) | ((codes & 0b0111) << 1)
    halves = (high_bytes.to(torch.int16) << 8).view(torch.float16)
    return halves.mul_(2**14).to(torch.bfloat16)

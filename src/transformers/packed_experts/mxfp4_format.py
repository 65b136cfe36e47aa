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
        values = _table_of_pairs(pairs.device).index_select(0, pairs.flatten().int())
        blocks = values.view(torch.bfloat16).view(*pairs.shape[:-1], BLOCK_SIZE)
        # A scale is the exponent of a bfloat16, in which the products are exact.
        scales = (rows[SCALES].to(torch.int16) << 7).view(torch.bfloat16)
        return blocks.mul_(scales.unsqueeze(-1)).flatten(-2).to(dtype)


def _table_of_pairs(device: torch.device) -> Tensor:
    """For each byte, its two values as bfloat16s in one int32. It is computed, since a graph can hold no upload."""
    pairs = torch.arange(256, dtype=torch.int16, device=device)
    codes = torch.stack([pairs & 0x0F, pairs >> 4], dim=-1)
    # A code has a sign, two bits of exponent and one of mantissa. In a float16 they give its value over 2 ** 14.
    halves = (((codes & 0b1000) << 12) | ((codes & 0b0111) << 9)).view(torch.float16)
    return (halves * 2**14).to(torch.bfloat16).view(torch.int32).flatten()

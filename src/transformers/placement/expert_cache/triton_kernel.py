"""The kernel of `copy_rows`. This module needs Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor


WORDS_PER_PROGRAM = 4096


@triton.jit
def copy_rows_kernel(
    source: tl.tensor, rows: tl.tensor, destination: tl.tensor, places: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.load(rows + tl.program_id(1))
    if row >= 0:
        place = tl.load(places + tl.program_id(1))
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        words = tl.load(source + row * size + at, mask=at < size)
        tl.store(destination + place * size + at, words, mask=at < size)


def launch(source: Tensor, rows: Tensor, destination: Tensor, places: Tensor) -> None:
    """All four are contiguous, and the indices are int64. Values of any dtype travel as plain words."""
    word = torch.int32 if source[0].nbytes % 4 == 0 else torch.uint8
    source, destination = (each.view(-1).view(word).view(len(each), -1) for each in (source, destination))
    size = source.shape[1]
    grid = (triton.cdiv(size, WORDS_PER_PROGRAM), len(rows))
    copy_rows_kernel[grid](source, rows, destination, places, size, WORDS_PER_PROGRAM)

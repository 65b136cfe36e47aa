"""
The formats of bitsandbytes, for stacks of matrices.

Each also translates between one matrix of a stack and its "saved" tensors: those that a linear layer of bitsandbytes
writes into a checkpoint, by their names in that layer.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, prod

import torch
from bitsandbytes import functional as bnb
from torch import Tensor
from torch.nn.functional import pad

from .layout import CODES, Projection


SCALES = "_absmax"
# What turns nested scales back into floats: an offset, a code book and their own scales. It is one tensor, as each
# costs a copy when offloaded. A checkpoint's code book need not be that of the installed bitsandbytes.
NESTED_STATE = "_nested_state"
BLOCK_SIZE = 64
NESTED_BLOCK_SIZE = 256
NESTED_CODE_COUNT = 256


@dataclass(frozen=True)
class FourBit:
    """NF4 or FP4, with a scale for each block of 64 values. If nested, the scales are in turn quantized to 8 bits."""

    quant_type: str
    is_nested: bool
    compute_dtype: torch.dtype
    # The dtype as which a checkpoint holds the bytes
    storage_dtype: torch.dtype

    saved_scales = "weight.absmax"

    def empty(self, projection: Projection, device: torch.device | str) -> dict[str, Tensor]:
        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(projection.experts, projection.parts, *shape, dtype=dtype, device=device)

        blocks = ceil(prod(projection.part_shape) / BLOCK_SIZE)
        codes = zeros(blocks, BLOCK_SIZE // 2, dtype=torch.uint8)
        if not self.is_nested:
            return {CODES: codes, SCALES: zeros(blocks, dtype=torch.int32)}
        return {
            CODES: codes,
            SCALES: zeros(blocks, dtype=torch.uint8),
            NESTED_STATE: zeros(1 + NESTED_CODE_COUNT + ceil(blocks / NESTED_BLOCK_SIZE), dtype=torch.int32),
        }

    def unpack(self, rows: Mapping[str, Tensor], projection: Projection, dtype: torch.dtype) -> Tensor:
        # The blocks of all matrices go through the kernel as one matrix.
        scales = self._scales(rows).flatten()
        shape = torch.Size([len(scales), BLOCK_SIZE])
        state = bnb.QuantState(scales, shape, blocksize=BLOCK_SIZE, quant_type=self.quant_type, dtype=dtype)
        blocks = bnb.dequantize_4bit(rows[CODES].reshape(-1, 1), state)
        parts = blocks.view(len(rows[CODES]), projection.parts, -1)[..., : prod(projection.part_shape)]
        return parts.reshape(-1, projection.outputs, projection.inputs)

    def _scales(self, rows: Mapping[str, Tensor]) -> Tensor:
        if not self.is_nested:
            return _floats(rows[SCALES])
        offset, code_book, nested_scales = _split_nested_state(rows[NESTED_STATE])
        scales = code_book.gather(-1, rows[SCALES].long())
        factors = nested_scales.repeat_interleave(NESTED_BLOCK_SIZE, dim=-1)
        return scales * factors[..., : scales.shape[-1]] + offset

    def quantize(self, matrix: Tensor) -> dict[str, Tensor]:
        codes, state = bnb.quantize_4bit(
            matrix, blocksize=BLOCK_SIZE, compress_statistics=self.is_nested, quant_type=self.quant_type
        )
        return _saved_with_state(codes, state)

    def dequantize(self, saved: Mapping[str, Tensor]) -> Tensor:
        return bnb.dequantize_4bit(saved["weight"], _state_of(saved))

    def from_saved(self, saved: Mapping[str, Tensor], projection: Projection) -> dict[str, Tensor]:
        state = _state_of(saved)
        found = (tuple(state.shape), state.quant_type, state.blocksize, state.nested)
        expected = (projection.part_shape, self.quant_type, BLOCK_SIZE, self.is_nested)
        if found != expected:
            raise ValueError(f"An expert's shape, type, block size and nesting are {found}, and should be {expected}.")

        codes = saved["weight"].flatten().view(torch.uint8)
        codes = pad(codes, (0, -len(codes) % (BLOCK_SIZE // 2))).view(-1, BLOCK_SIZE // 2)
        if not self.is_nested:
            return {CODES: codes, SCALES: _bits(state.absmax)}
        nested_state = torch.cat([state.offset.reshape(1), state.state2.code, state.state2.absmax])
        return {CODES: codes, SCALES: state.absmax, NESTED_STATE: _bits(nested_state)}

    def to_saved(self, part: Mapping[str, Tensor], projection: Projection) -> dict[str, Tensor]:
        scales, offset, nested_state = part[SCALES], None, None
        if self.is_nested:
            offset, code_book, nested_scales = _split_nested_state(part[NESTED_STATE])
            nested_state = bnb.QuantState(
                nested_scales, code=code_book, blocksize=NESTED_BLOCK_SIZE, dtype=torch.float32
            )
        else:
            scales = _floats(scales)
        state = bnb.QuantState(
            scales,
            projection.part_shape,
            code=bnb.get_4bit_type(self.quant_type, device="cpu"),
            blocksize=BLOCK_SIZE,
            quant_type=self.quant_type,
            dtype=projection.dtype,
            offset=offset,
            state2=nested_state,
        )
        codes = part[CODES].flatten()[: ceil(prod(projection.part_shape) / 2)]
        return _saved_with_state(codes.view(self.storage_dtype).unsqueeze(1), state)


@dataclass(frozen=True)
class EightBit:
    """The weights of LLM.int8(), with a scale for each output. The activations are not quantized."""

    compute_dtype = None
    saved_scales = "SCB"

    def empty(self, projection: Projection, device: torch.device | str) -> dict[str, Tensor]:
        shape = (projection.experts, projection.parts, *projection.part_shape)
        return {
            CODES: torch.zeros(shape, dtype=torch.int8, device=device),
            SCALES: torch.zeros(shape[:-1], dtype=torch.int32, device=device),
        }

    def unpack(self, rows: Mapping[str, Tensor], projection: Projection, dtype: torch.dtype) -> Tensor:
        values = bnb.int8_vectorwise_dequant(rows[CODES].flatten(0, 2), _floats(rows[SCALES]).flatten())
        return values.to(dtype).view(-1, projection.outputs, projection.inputs)

    def quantize(self, matrix: Tensor) -> dict[str, Tensor]:
        codes, scales, _ = bnb.int8_vectorwise_quant(matrix.half())
        return {"weight": codes, "SCB": scales}

    def dequantize(self, saved: Mapping[str, Tensor]) -> Tensor:
        _check_is_in_rows(saved)
        return bnb.int8_vectorwise_dequant(saved["weight"], saved["SCB"])

    def from_saved(self, saved: Mapping[str, Tensor], projection: Projection) -> dict[str, Tensor]:
        _check_is_in_rows(saved)
        return {CODES: saved["weight"], SCALES: _bits(saved["SCB"])}

    def to_saved(self, part: Mapping[str, Tensor], projection: Projection) -> dict[str, Tensor]:
        in_rows = torch.tensor(0, dtype=torch.uint8)
        return {"weight": part[CODES], "SCB": _floats(part[SCALES]), "weight_format": in_rows}


BnbFormat = FourBit | EightBit


def _bits(scales: Tensor) -> Tensor:
    return scales.float().view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _split_nested_state(bits: Tensor) -> tuple[Tensor, ...]:
    return _floats(bits).tensor_split([1, 1 + NESTED_CODE_COUNT], dim=-1)


def _saved_with_state(codes: Tensor, state: bnb.QuantState) -> dict[str, Tensor]:
    return {"weight": codes} | {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}


def _state_of(saved: Mapping[str, Tensor]) -> bnb.QuantState:
    scales = {name: tensor for name, tensor in saved.items() if name != "weight"}
    return bnb.QuantState.from_dict(scales, saved["weight"].device)


def _check_is_in_rows(saved: Mapping[str, Tensor]) -> None:
    if "weight_format" in saved and saved["weight_format"].item() != 0:
        raise ValueError("An 8-bit weight is in the tiled layout of an old GPU, and not in rows.")

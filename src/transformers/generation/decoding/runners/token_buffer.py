"""The ids of a batch, which grow and shrink at their end."""

import torch
from torch import Tensor

from ...devices import sent


class TokenBuffer:
    """It joins its pieces only when asked for all ids, which a draft's steps seldom do."""

    def __init__(self, ids: Tensor) -> None:
        self.device = ids.device
        self.length = ids.shape[1]
        self._pieces = [ids]

    @property
    def ids(self) -> Tensor:
        """`[rows, length]`"""
        if len(self._pieces) > 1:
            self._pieces = [torch.cat(self._pieces, dim=1)]
        return self._pieces[0]

    def last(self, count: int) -> Tensor:
        if self._pieces[-1].shape[1] == count:
            return self._pieces[-1]
        last_two = self._pieces[-2:]
        if sum(piece.shape[1] for piece in last_two) == count:
            return torch.cat(last_two, dim=1)
        return self.ids[:, self.length - count :]

    def append(self, tokens: Tensor) -> None:
        if tokens.shape[1]:
            self._pieces.append(sent(tokens, self.device))
            self.length += tokens.shape[1]

    def truncate(self, length: int) -> None:
        while self.length > length:
            piece = self._pieces.pop()
            self.length -= piece.shape[1]
            if self.length < length or not self._pieces:
                self._pieces.append(piece[:, : length - self.length])
                self.length = length


def shared_length(ids: Tensor, other: Tensor) -> int:
    """How many columns at the start the two have alike, in all rows."""
    length = min(ids.shape[1], other.shape[1])
    is_alike = (ids[:, :length] == other[:, :length].to(ids.device)).all(dim=0)
    return int(is_alike.cumprod(0).sum())

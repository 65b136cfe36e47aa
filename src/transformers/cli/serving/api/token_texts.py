"""How a single token is shown beside its log probability."""

import re
from typing import Any

from ....convert_slow_tokenizer import bytes_to_unicode


BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
CONTINUATION_BYTES = range(0x80, 0xC0)
# OpenAI's value for a token that cannot occur. JSON has no infinity.
LEAST_LOGPROB = -9999.0


class TokenTexts:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Some tokenizers drop the space before the first token of a text.
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self._length_before = len(self._decode(self._before))

    def text(self, token: int) -> str:
        return self._decode([*self._before, token])[self._length_before :]

    def utf8(self, token: int) -> list[int]:
        """A token may be only a part of a character."""
        text = self.text(token)
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if single_byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return [int(single_byte[1], 16)]
            if BYTE_OF_CHARACTER.keys() >= set(name):
                return [BYTE_OF_CHARACTER[character] for character in name]
        return list(text.encode())

    def characters(self, token: int) -> int:
        """How many begin in it."""
        return sum(byte not in CONTINUATION_BYTES for byte in self.utf8(token))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(LEAST_LOGPROB, logprob)

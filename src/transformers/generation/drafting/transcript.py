"""The tokens that are final, with the stop rules and the streamer that see each of them once and in order."""

from typing import Any

import torch

from ..configuration_utils import GenerationConfig
from ..stopping_criteria import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Transcript:
    """
    Attributes:
        length: The number of columns, with the prompt.
        finished: For each row, whether a stop rule has ended it.
        pad_token: What a finished row gets while others go on. With None it goes on too, as in plain decoding.
    """

    def __init__(
        self,
        input_ids: torch.Tensor,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        streamer: Any,
    ) -> None:
        self._input_ids, self._streamer = input_ids, streamer
        self._new_columns: list[list[int]] = []
        self.length, self.finished = input_ids.shape[1], [False] * input_ids.shape[0]
        keeps_scores = generation_config.return_dict_in_generate and generation_config.output_scores
        self.scores: tuple | None = () if keeps_scores else None

        # The two usual rules are applied on the host, which saves a wait for the device at every token.
        lengths = [rule.max_length for rule in stopping_criteria if type(rule) is MaxLengthCriteria]
        eos = [rule.eos_token_id for rule in stopping_criteria if type(rule) is EosTokenCriteria]
        self.max_length: int = min(lengths, default=generation_config.max_length)
        self.eos_tokens = {token for tokens in eos for token in tokens.flatten().tolist()}
        self._other_rules = StoppingCriteriaList(
            rule for rule in stopping_criteria if type(rule) not in (MaxLengthCriteria, EosTokenCriteria)
        )
        pads = len(self.finished) > 1 and any(hasattr(rule, "eos_token_id") for rule in stopping_criteria)
        self.pad_token: Any = int(generation_config._pad_token_tensor) if pads else None

    @property
    def input_ids(self) -> torch.Tensor:
        if self._new_columns:
            new = torch.tensor(list(zip(*self._new_columns)), device=self._input_ids.device)
            self._input_ids, self._new_columns = torch.cat([self._input_ids, new], dim=1), []
        return self._input_ids

    @property
    def is_done(self) -> bool:
        return all(self.finished)

    def is_padded(self, row: int) -> bool:
        return self.finished[row] and self.pad_token is not None

    def add(self, column: list[int]) -> None:
        """Adds one token to each row."""
        self._new_columns.append(column)
        self.length += 1
        stops = [self.length >= self.max_length or token in self.eos_tokens for token in column]
        if self._other_rules:
            stops = [a or b for a, b in zip(stops, self._other_rules(self.input_ids, self.scores).tolist())]
        self.finished = [a or b for a, b in zip(self.finished, stops)]
        if self._streamer is not None:
            self._streamer.put(torch.tensor(column, device="cpu"))

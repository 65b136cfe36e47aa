"""The tokens that are final, with the stop rules and the streamer that see each of them once and in order."""

import torch
from torch import Tensor

from ...devices import as_column, sent
from ...stopping_criteria import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from ..rules.acceptance import common_prefix_length, until_eos
from ..types import Call, Choice, Request


class Transcript:
    """
    The batch as plain decoding would have it, one column at a time.

    A request may be ahead of the `length` columns that are final, by up to `max_lead` tokens. These wait until all
    rows have that column, so that stop rules and the streamer see what they would in plain decoding.
    """

    def __init__(self, call: Call, max_lead: int) -> None:
        ids = call.input_ids
        self.requests = _requests_of(call)
        self.length = ids.shape[1]
        # It is less than `length` if a stop rule or the streamer has raised.
        self.delivered = self.length
        # By row, whether a stop rule has held for a final column
        self.finished = [False] * len(ids)
        # Under the names of `generate()`'s output, an entry for each final column
        self.recorded: dict[str, tuple[Tensor, ...]] = dict.fromkeys(_recorded_names(call), ())
        self._prompt_length = self.length
        self._max_lead = max_lead
        self._streamer = call.streamer
        self._ids = ids
        # Final columns that `_ids` does not have yet
        self._new_columns: list[list[int]] = []

        # The two usual rules are applied on the host, which saves a wait for the device at every token.
        lengths = [rule.max_length for rule in call.stop_rules if type(rule) is MaxLengthCriteria]
        self.max_length: int = min(lengths, default=call.config.max_length)
        eos = [rule.eos_token_id for rule in call.stop_rules if type(rule) is EosTokenCriteria]
        self._eos_tokens = {token for tokens in eos for token in tokens.flatten().tolist()}
        others = [rule for rule in call.stop_rules if type(rule) not in (MaxLengthCriteria, EosTokenCriteria)]
        self._other_rules = StoppingCriteriaList(others)
        # What a finished row gets while others go on. With None it goes on too, as in plain decoding.
        self._pad_token: int | None = None
        if len(ids) > 1 and any(hasattr(rule, "eos_token_id") for rule in call.stop_rules):
            self._pad_token = int(call.config._pad_token_tensor)

    @property
    def is_done(self) -> bool:
        return all(self.finished)

    def input_ids(self) -> Tensor:
        """The final columns, with the prompt."""
        if self._new_columns:
            new = torch.tensor(list(zip(*self._new_columns)), device="cpu")
            self._ids = torch.cat([self._ids, sent(new, self._ids.device)], dim=1)
            self._new_columns = []
        return self._ids

    def room(self) -> int:
        """How many drafted tokens could be of use. The pass adds one more."""
        shortest = min(request.length for request in self.requests if request.is_live)
        return max(self.max_length - shortest - 1, 0)

    def padded(self, tokens: Tensor) -> Tensor:
        """Finished rows get pads whatever their draft says, and so do not hold the others back."""
        if self._pad_token is None or not any(self.finished) or not tokens.shape[1]:
            return tokens
        return tokens.masked_fill(as_column(self.finished, tokens.device), self._pad_token)

    def add(self, choices: list[Choice], by_position: dict[str, Tensor]) -> list[int]:
        """
        Takes what it can of each row's tokens, and returns for each row how many of them were drafted ones.

        `by_position` has the scores and the logits, `[rows, positions, vocab]`, in case they are recorded.
        """
        if self._max_lead:
            return self._add_row_by_row(choices)
        return [self._add_column_by_column(choices, by_position)] * len(choices)

    def _add_column_by_column(self, choices: list[Choice], by_position: dict[str, Tensor]) -> int:
        """All rows stop where one leaves its draft."""
        accepted = 0
        while True:
            column = [self._token_at(accepted, row, choice) for row, choice in enumerate(choices)]
            for request, token in zip(self.requests, column):
                request.new_tokens.append(token)
            for name in self.recorded:
                self.recorded[name] += (by_position[name][:, accepted].clone(),)
            self._finalize(column)

            drafted = [choice.drafted[accepted : accepted + 1] for choice in choices]
            if drafted != [[token] for token in column]:
                return accepted
            accepted += 1
            is_scored = all(accepted < len(each.tokens) or self._is_padded(row) for row, each in enumerate(choices))
            if self.is_done or not is_scored:
                return accepted

    def _token_at(self, position: int, row: int, choice: Choice) -> int:
        if self._pad_token is not None and self.finished[row]:
            return self._pad_token
        return choice.tokens[position]

    def _add_row_by_row(self, choices: list[Choice]) -> list[int]:
        live = {row: request for row, request in enumerate(self.requests) if request.is_live}
        slowest = min(request.length + len(choices[row].tokens) for row, request in live.items())
        furthest = min(slowest + self._max_lead, self.max_length)

        accepted = [0] * len(choices)
        for row, request in live.items():
            tokens = until_eos(choices[row].tokens[: max(furthest - request.length, 1)], self._eos_tokens)
            request.new_tokens += tokens
            request.is_live = not self._ends(tokens[-1], request.length)
            accepted[row] = common_prefix_length(tokens, choices[row].drafted)

        while not self.is_done and (column := self._next_column()) is not None:
            self._finalize(column)
        return accepted

    def _next_column(self) -> list[int] | None:
        """None if a row does not have its token yet."""
        position = self.length - self._prompt_length
        column = []
        for row, request in enumerate(self.requests):
            if self._pad_token is not None and self.finished[row]:
                column.append(self._pad_token)
            elif position < len(request.new_tokens):
                column.append(request.new_tokens[position])
            else:
                return None
        return column

    def _finalize(self, column: list[int]) -> None:
        self._new_columns.append(column)
        self.length += 1
        stops = [self._ends(token, self.length) for token in column]
        if self._other_rules:
            other_stops = self._other_rules(self.input_ids(), self.recorded.get("scores")).tolist()
            stops = [one or other for one, other in zip(stops, other_stops)]
        self.finished = [before or now for before, now in zip(self.finished, stops)]
        for row, request in enumerate(self.requests):
            if self._is_padded(row) or self.is_done:
                request.is_live = False
        if self._streamer is not None:
            self._streamer.put(torch.tensor(column, device="cpu"))
        self.delivered = self.length

    def _ends(self, token: int, length: int) -> bool:
        return token in self._eos_tokens or length >= self.max_length

    def _is_padded(self, row: int) -> bool:
        return self.finished[row] and self._pad_token is not None


def _requests_of(call: Call) -> list[Request]:
    ids = call.input_ids
    mask = call.model_kwargs.get(
        "decoder_attention_mask" if call.model.config.is_encoder_decoder else "attention_mask"
    )
    # A model with codebooks has several rows of ids for each row of its mask.
    if mask is None or mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]:
        return [Request(prompt, None) for prompt in ids]
    return [Request(prompt, own) for prompt, own in zip(ids, mask[:, mask.shape[1] - ids.shape[1] :])]


def _recorded_names(call: Call) -> list[str]:
    if not call.config.return_dict_in_generate:
        return []
    asked = {"scores": call.config.output_scores, "logits": call.config.output_logits}
    return [name for name, is_asked in asked.items() if is_asked]

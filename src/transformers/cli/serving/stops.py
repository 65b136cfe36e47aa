"""OpenAI's `stop`: an answer ends before the first of these strings that it completes."""

from collections.abc import Sequence


def before_stop(text: str, stops: Sequence[str]) -> str:
    found = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text


class StopFilter:
    """For a text that comes in pieces. It holds back an end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.held = ""
        self.has_stopped = False
        self._stops = stops

    def put(self, piece: str) -> str:
        """Returns what can be shown now."""
        if self.has_stopped:
            return ""
        text = self.held + piece
        shown = before_stop(text, self._stops)
        self.has_stopped = shown != text
        if not self.has_stopped:
            shown = text[: self._start_of_possible_stop(text)]
        self.held = "" if self.has_stopped else text[len(shown) :]
        return shown

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)

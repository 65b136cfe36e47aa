"""The doctor's findings, as a table for an issue or as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .checks import CHECKS
from .machine import describe_machine
from .outcome import Outcome
from .processes import run_checks


@dataclass(frozen=True)
class Report:
    machine: dict[str, str]
    outcomes: dict[str, Outcome]

    @property
    def passed(self) -> bool:
        """A path that is skipped or unavailable is no failure."""
        return not any(outcome.status.is_failure for outcome in self.outcomes.values())

    def to_dict(self) -> dict[str, Any]:
        checks = {name: each._asdict() | {"status": each.status.value} for name, each in self.outcomes.items()}
        return {"passed": self.passed, "machine": self.machine, "checks": checks}

    def __str__(self) -> str:
        """In Markdown."""
        rows = []
        for name, (status, detail, cure) in self.outcomes.items():
            result = f"**{status.value}**" if status.is_failure else status.value
            rows.append((name, result, f"{detail} {cure}".strip()))
        machine = _table(("Machine", ""), self.machine.items())
        return f"{machine}\n\n{_table(('Check', 'Result', 'Details'), rows)}"


def examine(time_limit: float) -> Report:
    """Runs all checks. Each may take `time_limit` seconds."""
    return Report(describe_machine(), run_checks(CHECKS, time_limit))


def _table(heads: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    """All columns but the last are padded, for a terminal."""
    cells = [[_escaped(cell) for cell in row] for row in (heads, *rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(heads) - 1)]
    cells.insert(1, ["-" * width for width in (*widths, 3)])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, [*widths, 0]))} |" for row in cells)


def _escaped(text: str) -> str:
    """Markdown would end the cell at a bar, and hide `<path>` as a tag."""
    return text.replace("|", r"\|").replace("<", r"\<")

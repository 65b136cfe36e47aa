"""The sweep's table, and the lists behind it."""

from collections import defaultdict

from .compare import Result
from .inputs import TEXT_ONLY
from .placements import TITLES


def fault_count(result: Result) -> int:
    placed = [fault for faults in result.faults.values() for fault in faults.values()]
    return sum(fault is not None for fault in [*placed, result.expert_fault])


def report(results: list[Result], placements: list[str], checks: list[str]) -> str:
    built = [result for result in results if not result.unbuilt]
    lines = [f"{len(built)} of {len(results)} entries were built. A cell is failures / entries that ran.", ""]
    lines += [f"| Placement | {' | '.join(checks)} |", "|---" * (len(checks) + 1) + "|"]
    for placement in placements:
        ran = [[r.faults[placement][check] for r in built if check in r.faults.get(placement, ())] for check in checks]
        cells = [f"{sum(map(bool, faults))} / {len(faults)}" if faults else "out of scope" for faults in ran]
        lines.append(f"| {TITLES[placement]} | {' | '.join(cells)} |")

    if mixtures := [result.expert_fault for result in built if result.is_mixture]:
        lines += ["", f"{mixtures.count(None)} of {len(mixtures)} mixtures use the experts that their routers chose."]

    unreplayed = defaultdict(list)
    for placement in placements:
        if reasons := {r.entry: r.unreplayed[placement] for r in built if placement in r.unreplayed}:
            lines += ["", f"{TITLES[placement]}: {[*reasons.values()].count(None)} of {len(reasons)} were replayed."]
        for entry, reason in reasons.items():
            if reason:
                unreplayed[f"{entry}: {reason}"].append(placement)

    faults = defaultdict(list)
    for result in built:
        for placement, by_check in result.faults.items():
            for check, fault in by_check.items():
                if fault:
                    faults[f"{result.entry}: {fault}"].append(f"{placement} {check}")
    sections = {
        "Faults": [f"{fault} [{', '.join(cells)}]" for fault, cells in faults.items()],
        "Faults of experts": [f"{result.entry}: {result.expert_fault}" for result in built if result.expert_fault],
        "Not replayed": [f"{reason} [{', '.join(where)}]" for reason, where in unreplayed.items()],
        "Not built": [f"{result.entry}: {result.unbuilt}" for result in results if result.unbuilt],
        "Not compared, mostly as they fail on one device too": [
            f"{r.entry} {check}: {why}" for r in built for check, why in r.unsupported.items()
        ],
        "Text only": [f"{r.entry}: {why}" for r in built if (why := TEXT_ONLY.get(r.entry.partition("/")[2]))],
    }
    for title, items in sections.items():
        if items:
            lines += ["", f"{title}:", *(f"- {item}" for item in sorted(items))]
    return "\n".join(lines)

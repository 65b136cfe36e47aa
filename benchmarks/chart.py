"""A bar chart of speeds, as SVG."""

from html import escape


COLORS = {"stock": "#9aa0a6", "ours": "#1a73e8"}
LABEL_WIDTH, UNIT, ROW = 230, 220, 44


def chart(speeds: dict[str, dict[str, float]]) -> str:
    """`speeds` are relative to plain decoding, by case and then by package."""
    height = ROW * len(speeds) + 40
    width = LABEL_WIDTH + int(UNIT * max(max(case.values()) for case in speeds.values())) + 90
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for row, (case, by_package) in enumerate(speeds.items()):
        parts.append(f'<text x="{LABEL_WIDTH - 8}" y="{ROW * row + 48}" text-anchor="end">{escape(case)}</text>')
        for bar, (package, speed) in enumerate(by_package.items()):
            top, length = ROW * row + 17 * bar + 28, round(UNIT * speed)
            parts.append(f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length}" height="15" fill="{COLORS[package]}"/>')
            parts.append(f'<text x="{LABEL_WIDTH + length + 5}" y="{top + 12}">{speed:.2f} {package}</text>')
    plain = LABEL_WIDTH + UNIT
    parts.append(f'<path d="M{plain} 22V{height - 10}" stroke="black" stroke-opacity=".4" stroke-dasharray="3"/>')
    parts.append(f'<text x="{plain}" y="16" text-anchor="middle">speed of plain decoding</text>')
    header = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'{header} font-size="12">', *parts, "</svg>\n"])

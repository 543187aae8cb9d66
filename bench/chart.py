"""The ratios on the performance page as a dot plot, in SVG."""

import math
from html import escape

from tables import ratios

LABELS, OCTAVE, LINE, MARGIN = 480, 36, 17, 22
OCTAVES = range(-4, 9)


def across(ratio: float) -> float:
    return LABELS + MARGIN + OCTAVE * (min(max(math.log2(ratio), OCTAVES[0]), OCTAVES[-1]) - OCTAVES[0])


def chart(page: str) -> str:
    marks, y = [], 3 * LINE
    for device, title in (("gpu", "Hopper's kernels"), ("ampere", "The Ampere-class kernels"), ("cpu", "CPU")):
        marks.append(f'<text x="{LABELS}" y="{y}" text-anchor="end" font-weight="bold">{title}</text>')
        for label, values in ratios(page, device):
            y += LINE
            marks.append(f'<text x="{LABELS}" y="{y}" text-anchor="end">{escape(label)}</text>')
            marks.append(f'<path d="M{LABELS + 8} {y - 4}H{across(math.inf):.0f}" stroke="#eee"/>')
            dots = (
                f'<circle cx="{across(value):.0f}" cy="{y - 4}" r="4" fill="{"#06c" if value >= 1 else "#d40"}"/>'
                for value in values
            )
            marks.append(f'<g opacity="0.6">{"".join(dots)}</g>')
        y += 2 * LINE
    grid = [
        f'<path d="M{across(2**octave):.0f} {2 * LINE + 6}V{y - LINE}" stroke="{"#ddd" if octave else "#333"}"/>'
        f'<text x="{across(2**octave):.0f}" y="{2 * LINE}" text-anchor="middle">{2**octave:g}</text>'
        for octave in OCTAVES
    ]
    width = across(math.inf) + MARGIN
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {y}" font-family="sans-serif" '
        'font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS + MARGIN}" y="{LINE - 2}">The peer over Tenon, one dot for each case and precision</text>',
    ]
    return "\n".join([*head, *grid, *marks, "</svg>\n"])

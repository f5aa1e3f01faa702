"""Draws the results of scan_sweep.py as bandwidth against length.

python benchmarks/plot_sweep.py sweep.json sweep.svg
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

WIDTH, HEIGHT = 760, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 640, 50, 365
BYTES_PER_ELEMENT = 8  # an f32 is read, and one is written
STYLES = {
    "copy": ("#777777", 'stroke-dasharray="5 4"'),
    "torch.compile": ("#009e73", ""),
    "eager": ("#d55e00", ""),
    "Stepwell": ("#0072b2", ""),
}


def text(x, y, content, anchor="middle", style=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(content)}</text>'


def tick_step(highest):
    """1, 2 or 5 times a power of ten, such that at most six steps reach `highest`."""
    unit = 10 ** math.floor(math.log10(highest / 6))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)


def draw(sweep):
    curves = {}  # name: [(log2 of the length, GB/s)]
    for point in sweep["points"]:
        for name, ms in point["ms"].items():
            rate = point["elements"] * BYTES_PER_ELEMENT / ms / 1e6
            curves.setdefault(name, []).append((point["elements"].bit_length() - 1, rate))
    powers = [power for power, _ in curves["copy"]]
    highest = max(rate for curve in curves.values() for _, rate in curve)
    step = tick_step(highest)
    steps = math.ceil(highest / step)

    def x_of(power):
        return LEFT + (RIGHT - LEFT) * (power - powers[0]) / max(powers[-1] - powers[0], 1)

    def y_of(rate):
        return BOTTOM - (BOTTOM - TOP) * rate / (steps * step)

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 28, f"f32 cumsum on {sweep['machine']['device']}: GB/s read and written", "start", 'font-size="16"'),
        text((LEFT + RIGHT) / 2, HEIGHT - 12, "elements"),
    ]
    for rate in (count * step for count in range(steps + 1)):
        parts.append(f'<path d="M{LEFT} {y_of(rate):.1f}H{RIGHT}" stroke="#e4e4e4"/>')
        parts.append(text(LEFT - 8, y_of(rate) + 4, f"{rate:,g}", "end"))
    for power in powers[:: 3 if len(powers) > 12 else 1]:
        exponent = "".join("⁰¹²³⁴⁵⁶⁷⁸⁹"[int(digit)] for digit in str(power))
        parts.append(text(x_of(power), BOTTOM + 20, f"2{exponent}"))
    label_y = 0
    for name, curve in sorted(curves.items(), key=lambda item: -item[1][-1][1]):
        colour, dashes = STYLES[name]
        points = " ".join(f"{x_of(power):.1f},{y_of(rate):.1f}" for power, rate in curve)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5" {dashes}/>')
        label_y = max(y_of(curve[-1][1]) + 4, label_y + 16)  # labels of curves that end together must not overlap
        parts.append(text(RIGHT + 8, label_y, name, "start", f'fill="{colour}"'))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    arguments.svg.write_text(draw(json.loads(arguments.json.read_text())), encoding="utf-8")

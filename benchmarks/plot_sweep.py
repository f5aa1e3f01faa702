"""Draws the results of scan_sweep.py, scatter_sweep.py or matmul_sweep.py. It needs matplotlib.

python benchmarks/plot_sweep.py sweep.json sweep.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

BYTES_PER_ELEMENT = 8  # a scan reads an f32, and writes one
STYLES = {
    "copy": {"color": "#777777", "linestyle": "--"},
    "best strategy": {"color": "#777777", "linestyle": "--"},
    "torch.compile": {"color": "#009e73"},
    "max-autotune": {"color": "#009e73", "linestyle": ":"},
    "_weight_int4pack_mm": {"color": "#cc79a7"},
    "eager": {"color": "#d55e00"},
    "Stepwell": {"color": "#0072b2", "marker": "."},
}


def draw_scans(points, device):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    times, rates = figure.subplots(1, 2, sharex=True)
    for name in filter(points[0]["ms"].__contains__, STYLES):
        curve = {point["elements"]: point["ms"][name] for point in points if name in point["ms"]}
        times.loglog(curve.keys(), curve.values(), label=name, **STYLES[name])
        rates.plot(curve.keys(), [size * BYTES_PER_ELEMENT / ms / 1e6 for size, ms in curve.items()], **STYLES[name])
    for axes, unit in ((times, "ms"), (rates, "GB/s read and written")):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="elements", ylabel=unit)
    times.legend()
    figure.suptitle(f"f32 cumsum on {device}")
    return figure


def draw_scatters(points, device):
    widths, skews = (list(dict.fromkeys(point[key] for point in points)) for key in ("width", "skew"))
    figure = Figure(figsize=(9, 7), layout="constrained")
    grid = figure.subplots(len(widths), len(skews), sharex=True, sharey=True, squeeze=False)
    for width, row in zip(widths, grid):
        for skew, axes in zip(skews, row):
            times = {point["rows"]: point["ms"] for point in points if (point["width"], point["skew"]) == (width, skew)}
            curves = {
                "torch.compile": [ms["torch.compile"] for ms in times.values()],
                "Stepwell": [ms["auto"] for ms in times.values()],
                "best strategy": [min(ms[name] for name in ms if name != "torch.compile") for ms in times.values()],
            }
            for name, curve in curves.items():
                axes.loglog(times.keys(), curve, label=name, **STYLES[name])
            axes.set_xscale("log", base=2)
            axes.set(title=f"width {width}, {skew}", xlabel="rows of the target", ylabel="ms")
            axes.label_outer()
    grid[0, 0].legend()
    figure.suptitle(f"f32 index_add on {device}")
    return figure


def draw_products(points, device):
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for weights, axes in zip(("int8", "int4"), figure.subplots(1, 2, sharey=True)):
        times = {
            point["rows"]: point["ms"]
            for point in points
            if (point["weights"], point["dtype"]) == (weights, "bfloat16")
        }
        for name, style in STYLES.items():
            if curve := {rows: ms[name] for rows, ms in times.items() if name in ms}:
                label = name.lstrip("_")  # or the legend would leave it out
                axes.loglog(curve.keys(), curve.values(), label=label, **style)
        axes.set_xscale("log", base=2)
        axes.set(title=f"{weights} weights", xlabel="rows", ylabel="ms")
        axes.label_outer()
    figure.axes[-1].legend()
    figure.suptitle(f"A bf16 linear layer on {device}")
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    sweep = json.loads(arguments.json.read_text())
    mpl.rcParams.update({"svg.fonttype": "none", "axes.grid": True, "grid.color": "#e4e4e4"})
    drawers = {"skew": draw_scatters, "elements": draw_scans, "weights": draw_products}
    draw = next(drawer for key, drawer in drawers.items() if key in sweep["points"][0])
    draw(sweep["points"], sweep["machine"]["device"]).savefig(arguments.picture)

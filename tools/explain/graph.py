"""The launches and calls of a program as SVG: one below the other as they run, with the flow of data beside them."""

from html import escape

from .facts import Explanation, Step
from .tables import scaled

_PITCH, _HEIGHT, _WIDTH = 30, 24, 230
_LANE, _MOST_LANES = 7, 8
_LONGEST_LABEL = 25


def draw_graph(found: Explanation) -> str:
    edges = [(need, position) for position, step in enumerate(found.steps) for need in step.needs]
    lanes = _lanes([edge for edge in edges if edge[1] - edge[0] > 1])
    left = 10 + _LANE * (max(lanes.values(), default=0) + 1)
    traffic = {kernel.name: kernel.bytes_read + kernel.bytes_written for kernel in found.kernels}
    parts = [_edge(start, end, left, lanes.get(start)) for start, end in edges]
    parts += [_node(position, step, left, traffic) for position, step in enumerate(found.steps)]
    size = f'width="{left + _WIDTH + 6}" height="{len(found.steps) * _PITCH + 8}"'
    return f'<svg {size} role="list" aria-label="Launches and calls">{"".join(parts)}</svg>'


def _lanes(edges: list[tuple[int, int]]) -> dict[int, int]:
    """A lane for each step whose results skip some steps. The shortest lie innermost, so that few lines cross."""
    ends = dict(sorted(edges))
    taken: list[list[tuple[int, int]]] = [[] for _ in range(_MOST_LANES)]
    lanes = {}
    for start, end in sorted(ends.items(), key=lambda edge: edge[1] - edge[0]):
        free = (lane for lane, spans in enumerate(taken) if all(end <= low or high <= start for low, high in spans))
        lanes[start] = next(free, _MOST_LANES - 1)
        taken[lanes[start]].append((start, end))
    return lanes


def _top(position: int) -> int:
    return 6 + position * _PITCH


def _edge(start: int, end: int, left: int, lane: int | None) -> str:
    if end - start == 1 or lane is None:
        path = f"M{left + 16} {_top(start) + _HEIGHT}V{_top(end)}"
    else:
        side, leaves, enters = left - _LANE * (lane + 1), _top(start) + _HEIGHT - 7, _top(end) + 7
        path = f"M{left} {leaves}H{side + 4}q-4 0-4 4V{enters - 4}q0 4 4 4H{left}"
    return f'<path class="edge" data-from="{start}" data-to="{end}" d="{path}"/>'


def _node(position: int, step: Step, left: int, traffic: dict[str, int]) -> str:
    is_kernel = step.kind == "kernel"
    label = step.name if is_kernel else step.name.removeprefix("aten.").removesuffix(".default")
    label = label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 1] + "…"
    note = scaled(traffic[step.name], "B") if is_kernel else step.kind
    share = traffic[step.name] / max(1, *traffic.values()) if is_kernel else 0
    return (
        f'<g class="step {step.kind}" data-step="{position}" transform="translate({left} {_top(position)})" '
        f'role="listitem" tabindex="0"><title>{escape(step.name)}\n{escape(step.source or "")}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="4"/>'
        f'<rect class="traffic" x="2" y="{_HEIGHT - 4}" width="{share * (_WIDTH - 4):.1f}" height="2"/>'
        f'<text x="7" y="15">{escape(label)}</text>'
        f'<text class="note" x="{_WIDTH - 6}" y="15" text-anchor="end">{note}</text></g>'
    )

"""An explanation as one HTML file, which loads nothing. Its script only ever shows the program's strings as text."""

import base64
import hashlib
import json
import re
from dataclasses import asdict
from html import escape
from pathlib import Path

from .facts import Explanation
from .graph import draw_graph
from .listings import Line, changes, excerpts
from .tables import headline, remarks_table, tables_of


def render_page(found: Explanation, program: Path) -> str:
    template, style, script = (_asset(f"page.{kind}") for kind in ("html", "css", "js"))
    policy = f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'"
    parts = {
        "policy": policy,
        "title": escape(found.program),
        "headline": escape(headline(found)),
        "style": style,
        "graph": draw_graph(found),
        "data": json.dumps(_data(found, program), separators=(",", ":")).replace("<", "\\u003c"),
        "script": script,
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], template)


def _data(found: Explanation, program: Path) -> dict[str, object]:
    levels: list[dict[str, object]] = []
    earlier: list[Line] = []
    for name, lines in found.levels:
        # A level is the one before it, with these stretches of lines replaced.
        edits = [(start, end, lines[first:last]) for start, end, first, last in changes(earlier, lines)]
        levels.append({"name": name, "edits": edits})
        earlier = lines
    return {
        "origins": {number: origin.source for number, origin in found.origins.items()},
        "sources": list(excerpts(found.origins, program).items()),
        "levels": levels,
        "code": list(found.code.items()),
        "steps": list(map(asdict, found.steps)),
        "tables": list(map(asdict, [*tables_of(found), remarks_table(found)])),
    }


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()

"""The interactive view of a `Diagram`: a page of its own, which a report holds in a sandboxed frame.

A node's `inputs` and `outputs` count all of its edges, also those that the view does not hold. Its `account`
is None, or has `lines` (its explanation in a sentence, then details), `position` (from where it attends) and
`attention` (rows of a place and its shares on clean and on corrupted prompts).
"""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

if TYPE_CHECKING:
    from workbench.show.page import Diagram

_VIEW = ("graph", "canvas", "panel", "controls")
_DIGITS = 6


@cache
def script(*parts: str) -> str:
    """Without the last line's end, as a template includes a file."""
    texts = ((files("workbench.show") / f"diagram_{part}.js").read_text(encoding="utf-8") for part in parts)
    return "".join(texts).removesuffix("\n")


@cache
def policy() -> str:
    """The content security policy: no network, and no scripts but the view's. A frame inherits its page's."""
    digests = (hashlib.sha256(text.encode()).digest() for text in (script(*_VIEW), script("address")))
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    return (
        f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}; "
        "base-uri 'none'; form-action 'none'"
    )


def document(diagram: "Diagram", environment: jinja2.Environment) -> str:
    data = {
        "nodes": _plain(diagram.nodes.to_dict("list")),
        "edges": _plain(diagram.edges.to_dict("list")),
        "ports": list(diagram.ports),
        "count": diagram.count,
        "total": diagram.total,
    }
    return environment.get_template("diagram.html").render(
        data=data, script=script(*_VIEW), policy=policy(), signs=diagram.signs
    )


def height(diagram: "Diagram") -> int:
    """Pixels for the frame, which cannot resize itself: enough for every row, within a screen or so."""
    return min(max(130 + 40 * diagram.nodes["row"].nunique(), 400), 720 if len(diagram.nodes) < 300 else 940)


def _plain(value: Any) -> Any:
    """Data for JSON, which has no NaN. Numbers are shortened to keep the page small."""
    if isinstance(value, float | np.floating):
        return float(f"{value:.{_DIGITS}g}") if np.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value

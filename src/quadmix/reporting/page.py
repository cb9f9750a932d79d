"""`report.html`: one file, without scripts, made from a run's result and the evidence gathered with it."""

import re
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from quadmix.base.messages import without_secrets
from quadmix.base.sizes import format_size
from quadmix.io.storage import atomic
from quadmix.reporting import charts
from quadmix.results import arms

PAGE, EVIDENCE = "report.html", "report.json"

_UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# A sentence of the summary starts a point of its own, unless it goes on from the one before.
_NEW_POINT = re.compile(r"(?<=\.) (?=[A-Z\d])(?!(?:Against|Allowing|Before|It|A checkpoint,) )")


def write_page(path: Path, result: dict[str, Any], evidence: dict[str, Any]) -> None:
    templates = Environment(
        loader=PackageLoader("quadmix.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"charts": charts, "arms": arms}
    templates.filters |= {
        "points": _NEW_POINT.split,
        "size": format_size,
        "count_of": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
        "percent": _percent,
        "signed": lambda value, digits=3: f"{value:+.{digits}f}".replace("-", "−"),
        "without_secrets": without_secrets,
        "file_name": lambda path: PurePath(path.partition("?")[0]).name,
    }
    page = templates.get_template("report.html").render(result | {"result": result, "evidence": evidence})
    with atomic(path) as partial:
        # Control characters in users' text could hide or reverse the text around them.
        partial.write_text(_UNSEEN.sub("\ufffd", page), encoding="utf-8")


def _percent(share: float) -> str:
    return "0%" if not share else "<0.1%" if share < 0.0005 else f"{share:.1%}".replace("100.0", "100")

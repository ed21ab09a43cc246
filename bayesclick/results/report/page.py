"""Filling the report's template. Jinja escapes all of the user's text."""

import base64
import hashlib
import os
import re
from importlib.resources import files
from typing import Any

from bayesclick.errors import DataError, whole_number
from bayesclick.files import replacing
from bayesclick.inference.program import inputs
from bayesclick.inference.state import FitState
from bayesclick.results import summaries
from bayesclick.results.rankers.verdict import in_words
from bayesclick.results.report import sections

_LONGEST_TEXT = 200
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def to_html(
    fit: FitState,
    path: str | os.PathLike[str] | None,
    log: Any,
    titles: Any,
    scores: Any,
    top: int,
    include_private: bool,
    level: float,
    seed: int,
) -> str | None:
    """See `Posterior.to_html`."""
    summaries.half_width(level)
    top, seed = whole_number("top", top, 1), whole_number("seed", seed, 0)
    if not fit.model.of_pages:
        raise DataError(f"A report is about pages of results, and {fit.model!r} is no click model.")
    if scores is not None and log is not None:
        log = inputs.whole(fit, log)  # it is needed twice, and may be an iterator
    checked = log is not None and getattr(log, "click", True) is not None
    page = _rendered(
        verdict=None if scores is None else sections.verdict(fit, scores, log, level, seed),
        gains=sections.gains(fit, titles, top, include_private, level, seed),
        contents=sections.contents(fit),
        reading=sections.reading(fit, level),
        check=sections.fit_check(fit, log, level, seed) if checked else None,
        level=level,
    )
    if path is None:
        return page
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
    return None


def _rendered(**facts: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": lambda x: f"{x:,.0f}",
        "clicks": "{:.3f}".format,
        "gain": lambda x: f"{x:+.3f}".replace("-", "\N{MINUS SIGN}"),
        "percent": lambda x, digits=0: f"{x:.{digits}%}",
        "text": _shortened,
        "in_words": in_words,
    }
    script = (files(__package__) / "assets" / "report.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template("report.html").render(**facts, script=script, digest=digest)


def _shortened(value: object) -> str:
    text = _CONTROL.sub(" ", str(value))
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"

"""How a posterior looks in a notebook."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesclick.data.encoded import queries_of
from bayesclick.inference.components.network import Network
from bayesclick.inference.state import FitState

if TYPE_CHECKING:
    from bayesclick.results.posterior import Posterior

_ROWS = 5


def html(post: "Posterior") -> str:
    """What was fitted, any notes, the shared chances, and the busiest query's best documents."""
    fit, chains = post.state, post.state.guide.chains
    method = f"NUTS, {chains} chains" if chains else "natural-gradient SVI"
    if any(
        isinstance(term, Network) for predictor in fit.guide.predictors for term in predictor.terms
    ):
        method += ", and Adam for the backbone"
    parts = [
        f"<p><b>Posterior</b> of <code>{escape(repr(fit.model))}</code> by {method}: "
        f"{fit.pages:,} pages, {fit.impressions:,} impressions</p>"
    ]
    if notes := post.notes:
        parts.append(f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>")
    constants = {x.name: post.estimates(x.name) for x in fit.guide.predictors if x.constant}
    if constants:
        table = pd.concat(constants, names=["parameter"]).reset_index(level=0)
        parts.append(_table("Shared by all queries, with 90% intervals", table))
    local = [predictor for predictor in fit.guide.predictors if predictor.local]
    chances = {predictor.name for predictor in local if predictor.link == "probit"}
    if chances & set(fit.model.relevance_from) or (local and fit.model.coupling == "rows"):
        table = post.relevance(query=busiest_query(fit))
        title = (
            f"Relevance for the busiest query: {min(_ROWS, len(table))} of {len(table):,} documents"
        )
        parts.append(_table(title, table.head(_ROWS)))
    # The classes stop a notebook from typesetting ids that hold a dollar sign.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def busiest_query(fit: FitState) -> object:
    pairs = fit.guide.all_pairs()
    code = np.bincount(queries_of(pairs.keys), pairs.counts[0]).argmax()
    return fit.encoder.vocabularies["query"].values[int(code)].as_py()


def _table(title: str, table: pd.DataFrame) -> str:
    return f"<p>{title}</p>{table.to_html(index=False, border=0, float_format='{:.3f}'.format)}"

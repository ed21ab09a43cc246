"""Truth that owes nothing to the package: a brute-force likelihood, and a plain simulator."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

GAMMA, ALPHAS = 0.85, (0.9, 0.6, 0.25)


def patterns(length):
    return np.array(list(product((0, 1), repeat=length)))


def chance_of(clicks, attract, after_click, after_skip):
    """Summed over where the user stopped. Each argument is a function of (place, last click)."""
    total, reach, last = 0.0, 1.0, 0
    for i, click in enumerate(clicks):
        reach = reach * (attract(i, last) if click else 1 - attract(i, last))
        go_on = (after_click if click else after_skip)(i, last)
        if not any(clicks[i + 1 :]):
            total = total + reach * (1 if i == len(clicks) - 1 else 1 - go_on)
        reach, last = reach * go_on, i + 1 if click else last
    return total


def examination(length):
    return np.arange(1, length + 1) ** -0.8


def browse(rng, attract, after_click, after_skip):
    """[page, place] clicks of users who follow a chain."""
    clicks, looking = np.zeros(attract.shape, bool), np.ones(len(attract), bool)
    after_click, after_skip = (np.broadcast_to(x, attract.shape) for x in (after_click, after_skip))
    for i in range(attract.shape[1]):
        clicks[:, i] = looking & (rng.random(len(attract)) < attract[:, i])
        go_on = np.where(clicks[:, i], after_click[:, i], after_skip[:, i])
        looking &= rng.random(len(attract)) < go_on
    return clicks


def table(query, doc, clicks):
    pages, length = doc.shape
    return pd.DataFrame(
        {
            "page": np.arange(pages).repeat(length),
            "query": query.repeat(length),
            "doc": doc.ravel(),
            "rank": np.tile(np.arange(1, length + 1), pages),
            "click": clicks.ravel().astype(int),
        }
    )


@cache
def known(model, pages, queries=60, length=6, shuffle=1.0, skill=0.6, seed=0):
    """A log, and the true `attractiveness` and `satisfaction` of each `doc`."""
    rng, docs = np.random.default_rng(seed), length + 4
    odds = rng.normal(-0.8, 0.4, (queries, 1)) + rng.normal(0, 0.9, (queries, docs))
    satisfy, query = (
        rng.uniform(0.2, 0.8, odds.size),
        (queries * rng.random(pages) ** 2).astype(int),
    )
    ranker = (skill * odds + rng.normal(size=odds.shape))[query]
    shown = np.argsort(-ranker - shuffle * rng.normal(size=ranker.shape))[:, :length]
    doc = query[:, None] * docs + shown
    r, s = expit(odds).ravel()[doc], satisfy[doc]
    if model in ("PBM", "UBM"):
        clicks, last = np.zeros(r.shape, bool), np.zeros(pages, int)
        for i in range(length):
            looks = examination(length)[i - last if model == "UBM" else i]
            clicks[:, i] = rng.random(pages) < r[:, i] * looks
            last[clicks[:, i]] = i + 1
    else:
        going_on = {
            "Cascade": (0.0, 1.0),
            "DCM": (np.linspace(0.7, 0.3, length), 1.0),
            "CCM": (ALPHAS[1] * (1 - r) + ALPHAS[2] * r, ALPHAS[0]),
            "SDBN": (1 - s, 1.0),
            "DBN": (GAMMA * (1 - s), GAMMA),
        }
        clicks = browse(rng, r, *going_on[model.replace("GCM", "DBN")])
    truth = {"attractiveness": expit(odds).ravel(), "satisfaction": satisfy}
    return table(query, doc, clicks), pd.DataFrame({"doc": np.arange(odds.size)} | truth)


def coverage(estimates, truth):
    """The share of intervals that hold the truth."""
    truth = np.asarray(truth)
    return np.mean(
        (estimates["lower"].to_numpy() <= truth) & (truth <= estimates["upper"].to_numpy())
    )


CLICK_MODELS = ("PBM", "UBM", "Cascade", "DCM", "CCM", "SDBN", "DBN", "GCM")

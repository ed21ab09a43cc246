"""Logs with known parameters, for the scripts beside this one."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesclick as bc

EXAMINATION = np.arange(1, 101) ** -0.7
SHARED = {
    "PBM": {"examination": EXAMINATION.tolist()},
    "UBM": {"examination": lambda rank, last: 0.97 ** (rank - 1) * (rank - last) ** -0.6},
    "Cascade": {},
    "DCM": {"continuation": np.linspace(0.6, 0.3, 10).tolist()},
    "CCM": {"alpha1": 0.9, "alpha2": 0.6, "alpha3": 0.25},
    "SDBN": {},
    "DBN": {"continuation": 0.9},
}


@dataclass
class Known:
    log: pd.DataFrame
    pairs: pd.DataFrame


def simulate(model, pages, queries, *, shuffle=1.0, skill=0.5, longest=10, ragged=False, seed=0):
    """Zipf-distributed queries, each with twice as many documents as a page can show.

    The ranker's score is `skill` times the true log odds, plus lasting noise, plus `shuffle` times
    fresh noise on each page. Neither true chance follows a probit prior. The GCM gets DBN's users.
    """
    rng, docs, model = np.random.default_rng(seed), 2 * longest, model.replace("GCM", "DBN")
    odds = rng.normal(-1, 0.5, (queries, 1)) + rng.normal(size=(queries, docs))
    pairs = pd.DataFrame(
        {
            "query": np.arange(queries).repeat(docs),
            "doc": np.arange(odds.size),
            "attractiveness": expit(odds).ravel(),
            "satisfaction": rng.beta(2, 2, odds.size),
        }
    )
    ranker = (skill * odds + rng.normal(size=odds.shape)).astype(np.float32)
    popularity = 1 / np.arange(1, queries + 1)
    query = rng.choice(queries, pages, p=popularity / popularity.sum())
    noisy = ranker[query] + shuffle * rng.standard_normal((pages, docs), np.float32)
    shown = np.argsort(-noisy)[:, :longest]
    lengths = rng.integers(1, longest + 1, pages) if ragged else np.full(pages, longest)
    page, place = np.nonzero(np.arange(longest) < lengths[:, None])
    doc = query[page] * docs + shown[page, place]
    log = pd.DataFrame({"page": page, "query": query[page], "doc": doc, "rank": place + 1})
    users = bc.Simulator(getattr(bc, model)(), pairs, seed=seed, **SHARED[model])
    return Known(log.assign(click=users.simulate(log).click.astype(np.int8)), pairs)

"""Does a ranker trained on our judgments beat one trained on raw click rates?

    python inference/ranker.py [--seeds 3]

Documents have eight features, which fix most of their true relevance. An old ranker that trusts
the wrong features shows them to simulated users. LightGBM is trained on each kind of label, and
scored on new queries by nDCG@10, with true relevance as the gain.
"""

import argparse

import lightgbm
import numpy as np
import pandas as pd
from scipy.special import expit

import bayesclick as bc

QUERIES, DOCS, SHOWN, PAGES = 1000, 20, 10, 50_000
TRUE_WEIGHTS = np.array([0.7, 0.5, 0.4, 0.3, 0, 0, 0, 0])
OLD_WEIGHTS = np.array([0.5, 0.3, 0, 0, 0.8, 0.6, 0, 0])
# The users, and the offset of attraction that gives about this click rate.
SCENES = {"PBM, 3%": ("pbm", -3.8), "PBM, 30%": ("pbm", 0.6), "DBN, 3%": ("dbn", -3.8)}
SCENES |= {"DBN, 13%": ("dbn", -0.5)}


def world(users, offset, rng):
    """[query, doc]: features, attractiveness, satisfaction, and the old ranker's score."""
    x = rng.normal(size=(QUERIES, DOCS, len(TRUE_WEIGHTS)))
    fit = x @ TRUE_WEIGHTS + 0.3 * x[..., 0] * x[..., 1] + 0.4 * rng.normal(size=x.shape[:2])
    attract = expit(offset + fit + 0.5 * rng.normal(size=(QUERIES, 1)))
    satisfy = expit(0.5 * x[..., 6] - 0.3) if users == "dbn" else np.ones_like(attract)
    return x, attract, satisfy, x @ OLD_WEIGHTS


def clicks(users, attract, satisfy, old, rng):
    popularity = 1 / np.arange(10, QUERIES + 10)
    query = rng.choice(QUERIES, PAGES, p=popularity / popularity.sum())[:, None]
    doc = np.argsort(-old[query[:, 0]] - 0.5 * rng.normal(size=(PAGES, DOCS)))[:, :SHOWN]
    chance, rank = rng.random((3, PAGES, SHOWN)), np.arange(1, SHOWN + 1)
    click = chance[0] < attract[query, doc]
    if users == "pbm":
        click &= chance[1] < rank**-0.7
    else:
        leaves = (click & (chance[1] < satisfy[query, doc])) | (chance[2] > 0.85)
        click &= leaves.cumsum(1) - leaves == 0
    columns = np.broadcast_arrays(np.arange(PAGES)[:, None], query, doc, rank, click)
    names = ["page", "query", "doc", "rank", "click"]
    return pd.DataFrame({name: x.ravel() for name, x in zip(names, columns, strict=True)})


def ndcg(scores, gains):
    discount = 1 / np.log2(np.arange(2, SHOWN + 2))
    found = np.take_along_axis(gains, np.argsort(-scores)[:, :SHOWN], 1)
    return float((found @ discount / (-np.sort(-gains)[:, :SHOWN] @ discount)).mean())


def trained(x, pairs, label, objective="lambdarank"):
    groups = pairs.groupby("query", sort=False).size()
    data = lightgbm.Dataset(x[pairs["query"], pairs["doc"]], np.asarray(label), group=groups)
    settings = {"objective": objective, "num_leaves": 15, "num_threads": 1, "verbose": -1}
    return lightgbm.train(settings, data, 60)


def run(users, offset, seed):
    rng = np.random.default_rng(seed)
    x, attract, satisfy, old = world(users, offset, rng)
    log = clicks(users, attract, satisfy, old, rng)
    post = (bc.PBM() if users == "pbm" else bc.DBN()).fit(log, progress=False)

    rates = log.groupby(["query", "doc"], as_index=False).agg(
        click=("click", "mean"), shown=("click", "size")
    )
    often = rates[rates["shown"] >= 10]
    graded = np.searchsorted(rates["click"].quantile([0.4, 0.7, 0.9]), rates["click"])
    rankers = {
        "click rates, regressed": trained(x, rates, rates["click"], "regression"),
        "click rates, graded": trained(x, rates, graded),
        "click rates of pairs shown 10 times, regressed": trained(
            x, often, often["click"], "regression"
        ),
    }
    rules = {
        "judgments": {},
        "per_query=True": {"per_query": True},
        "min_impressions=1": {"min_impressions": 1},
        "min_impressions=30": {"min_impressions": 30},
        'by="lower"': {"by": "lower"},
    }
    for name, rule in rules.items():
        data = post.ranker_data(**rule)
        rankers[name] = trained(x, data.pairs, data.label)

    x, attract, satisfy, old = world(users, offset, rng)
    flat = x.reshape(-1, x.shape[-1])
    scores = {"old ranker": old}
    scores |= {k: r.predict(flat, num_threads=1).reshape(old.shape) for k, r in rankers.items()}
    return {"click rate": log["click"].mean()} | {
        name: ndcg(score, attract * satisfy) for name, score in scores.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    means = {k: pd.DataFrame(run(*v, seed) for seed in seeds).mean() for k, v in SCENES.items()}
    print(pd.DataFrame(means).round(3).to_string())

"""Held-out log-likelihood on real logs, and nDCG where they have grades.

python inference/accuracy.py FOLDER

FOLDER has a folder for each log, with train.parquet, test.parquet and perhaps labels.parquet.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from processes import header, row, timed

import bayesclick as bc
from bayesclick.inference import stream

MODELS = ("PBM", "UBM", "Cascade", "DCM", "CCM", "SDBN", "DBN", "GCM", "Unified")


def streamed(model, log):
    """A fit in ten chunks, with no pooling and no refit from kept pages."""
    with patch.multiple(stream, _REPLAY_RESULTS=0, _POOLED_RESULTS=1):
        chunks = map(log.take, np.array_split(np.arange(len(log)), 10))
        return model.fit(chunks, progress=False)


def main(data):
    folders = sorted(path.parent for path in data.glob("*/train.parquet"))
    header("Log", "Model", "Held-out", "Ten shuffled chunks", "Ten chunks by query", "Fit, s")
    for folder in folders:
        frame, test = (
            pd.read_parquet(folder / "train.parquet"),
            bc.read_log(folder / "test.parquet"),
        )
        train = bc.ClickLog(frame)
        shuffled = train.take(np.random.default_rng(0).permutation(len(train)))
        by_query = train.take(np.argsort(train.query.codes, kind="stable"))
        for name in MODELS:
            model = getattr(bc, name)()
            post, seconds = timed(model.fit, frame, progress=False)
            posts = post, streamed(model, shuffled), streamed(model, by_query)
            score, *others = (each.score(test)["log_likelihood"] for each in posts)
            moves = (f"{other - score:+.5f}" for other in others)
            row(folder.name, name, f"{score:.5f}", *moves, f"{seconds:.2f}")

    header("Log", "Model", "nDCG@5", "With usual_rank=False", "Logged order")
    for path in data.glob("*/labels.parquet"):
        train, labels = bc.read_log(path.with_name("train.parquet")), pd.read_parquet(path)
        for name in MODELS:
            models = (getattr(bc, name)(usual_rank=usual) for usual in (True, False))
            default, plain = (m.fit(train, progress=False).ndcg(labels)["ndcg"] for m in models)
            figures = default["model"], plain["model"], default["logged order"]
            row(path.parent.name, name, *(f"{figure:.3f}" for figure in figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

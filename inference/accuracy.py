"""Held-out log-likelihood on real logs, and nDCG where they have grades.

python inference/accuracy.py FOLDER

FOLDER has a folder for each log, with train.parquet, test.parquet and perhaps labels.parquet.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from processes import header, row, timed

import bayesclick as bc

MODELS = ("PBM", "UBM", "Cascade", "DCM", "CCM", "SDBN", "DBN", "GCM")


def main(data):
    folders = sorted(path.parent for path in data.glob("*/train.parquet"))
    header("Log", "Model", "Held-out", "Shuffled, it moves", "Ten updates, it moves", "Fit, s")
    for folder in folders:
        frame, test = (
            pd.read_parquet(folder / "train.parquet"),
            bc.read_log(folder / "test.parquet"),
        )
        train = bc.ClickLog(frame)
        shuffled = train.take(np.random.default_rng(0).permutation(len(train))).to_pandas()
        for name in MODELS:
            model = getattr(bc, name)()
            post, seconds = timed(model.fit, frame, progress=False)
            first, *later = map(train.take, np.array_split(np.arange(len(train)), 10))
            updated = model.fit(first, progress=False)
            for part in later:
                updated = updated.update(part, progress=False)
            posts = post, model.fit(shuffled, progress=False), updated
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

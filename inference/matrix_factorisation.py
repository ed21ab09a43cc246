"""MF on the keyword x ad matrix: accuracy against its baselines, and speed against myFM.

python inference/matrix_factorisation.py DATA [--peer PYTHON] [--splits 20]

DATA is the folder with keyword_ads.parquet. PYTHON is the interpreter of an environment that has
myfm 0.4.0 and setuptools<81. Set OMP_NUM_THREADS=1: times are CPU seconds.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import bayesclick as bc
from bayesclick.experiments import keyword_ads

OURS = bc.MF(rank=2, features=["ads"])
BASELINE = "mean of means"
PEER_SWEEPS = (25, 50, 75, 100)
PEER = """
import sys, time, myfm, numpy as np
from scipy import sparse

folder, sweeps = sys.argv[1], int(sys.argv[2])
cells = np.load(f"{folder}/cells.npz")
rows, train = np.arange(len(cells["ctr"])), ~cells["test"]
sides = [sparse.csr_matrix((np.ones(len(rows)), (rows, cells[k]))) for k in ("keyword", "ad")]
x, groups = sparse.hstack(sides).tocsr(), [side.shape[1] for side in sides]
seen, rates, model = x[train], cells["ctr"][train], myfm.MyFMRegressor(rank=2, random_seed=0)
start = time.process_time()
model.fit(seen, rates, n_iter=sweeps, n_kept_samples=sweeps - 5, group_shapes=groups)
seconds = time.process_time() - start
np.savez(f"{folder}/result.npz", predicted=model.predict(x), seconds=seconds)
"""


def show(title: str, table: pd.DataFrame) -> None:
    """Each predictor's metrics, and how far each is from the baseline's."""
    metrics = table[list(keyword_ads.METRICS)]
    changes = (metrics / metrics.loc[BASELINE] - 1).map("{:+.1%}".format)
    table = table.round(4).join(changes.set_axis(["Δ rmse", "Δ precision", "Δ error"], axis=1))
    print(f"\n{title}\n{table.to_string()}", flush=True)


def given_split(cells: pd.DataFrame, test: np.ndarray, peer: str | None) -> None:
    train, asked = cells[~test], cells.drop(columns=["position", "ctr"])
    results = {BASELINE: (keyword_ads.mean_of_means(train, asked), np.nan)}
    OURS.fit(train[:1000], progress=False)  # torch's first call is slow, as an import is
    ordinal = bc.MF(rank=2, features=["ads"], likelihood="ordinal")
    for name, model in {
        "MF, no features": bc.MF(rank=2),
        "MF": OURS,
        "MF, ordinal": ordinal,
    }.items():
        start = time.process_time()
        post = model.fit(train, progress=False)
        seconds = time.process_time() - start
        results[name] = post.predict(asked), seconds
    with tempfile.TemporaryDirectory() as folder:
        codes = {name: pd.factorize(cells[name])[0] for name in ("keyword", "ad")}
        np.savez(f"{folder}/cells.npz", test=test, ctr=cells["ctr"].where(~test), **codes)
        for sweeps in PEER_SWEEPS if peer else ():
            done = subprocess.run(
                [peer, "-c", PEER, folder, str(sweeps)], capture_output=True, text=True
            )
            if done.returncode:
                raise SystemExit(f"myFM failed:\n{done.stderr}")
            with np.load(f"{folder}/result.npz") as saved:
                results[f"myFM, {sweeps} sweeps"] = saved["predicted"], float(saved["seconds"])
    rows = {
        name: {**keyword_ads.metrics(cells, test, predicted), "fit seconds": seconds}
        for name, (predicted, seconds) in results.items()
    }
    show("The file's own split", pd.DataFrame(rows).T)


def planted() -> None:
    rng = np.random.default_rng(0)
    keyword, ad = np.divmod(rng.choice(600 * 400, 30_000, replace=False), 400)
    truth = 0.5 + 0.03 * (rng.normal(size=(600, 3))[keyword] * rng.normal(size=(400, 3))[ad]).sum(1)
    cells = pd.DataFrame({"keyword": keyword, "ad": ad, "ctr": rng.normal(truth, 0.03)})
    train, test, rows = cells[:27_000], cells[27_000:].reset_index(drop=True), {}
    for rank in (0, 3, 10):
        post = bc.MF(rank).fit(train, progress=False)
        bounds = post.predict_interval(test)
        rows[f"rank {rank}"] = {
            "rmse": post.score(test)["rmse"],
            "rmse against truth": np.mean((post.predict(test) - truth[27_000:]) ** 2) ** 0.5,
            "90% intervals cover": test["ctr"].between(bounds["lower"], bounds["upper"]).mean(),
        }
    print(f"\nPlanted rank 3, noise 0.03\n{pd.DataFrame(rows).T.round(4).to_string()}", flush=True)


def protocol(cells: pd.DataFrame, splits: int) -> None:
    predictors = {
        BASELINE: keyword_ads.mean_of_means,
        "SGD, rank 1, 10 epochs": keyword_ads.point_estimate(),
        "MF": keyword_ads.bayesian(OURS),
    }
    for name, matrix in {"Full": cells, "Dense": keyword_ads.dense(cells)}.items():
        scores = keyword_ads.evaluate(matrix, predictors, splits).groupby("predictor", sort=False)
        show(f"{name} matrix, {len(matrix):,} cells, mean of {splits} splits", scores.mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", help="a Python that has myFM")
    parser.add_argument("--splits", type=int, default=20, help="0 leaves out the protocol")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cells = pd.read_parquet(options.data / "keyword_ads.parquet")
    given_split(cells, cells.pop("test").to_numpy(), options.peer)
    planted()
    if options.splits:
        protocol(cells, options.splits)

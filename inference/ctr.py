"""The figures of models/ctr.md and models/composition.md, all through `bc.CTR`.

    OMP_NUM_THREADS=1 python inference/ctr.py FRAPPE PEER_PYTHON [--parts ablation speed ...]

FRAPPE is a folder with train.parquet, valid.parquet and test.parquet, each with `click` and
Frappe's ten fields as integers. models/ctr.md says where they come from, and how the training file
is rebuilt. PEER_PYTHON is an interpreter that has torch-rechub and pyarrow. Times are CPU seconds.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr

import bayesclick as bc

SEEDS = 0, 1, 2
ABLATION = {
    "FM": (bc.CTR("fm"), SEEDS),
    "FM + CL4CTR": (bc.CTR("fm", contrastive=bc.CL4CTR()), SEEDS),
    "FM + alignment": (bc.CTR("fm", contrastive=bc.CL4CTR(alpha=0, uniformity=False)), SEEDS),
    "FM + alignment + uniformity": (bc.CTR("fm", contrastive=bc.CL4CTR(alpha=0)), SEEDS),
    "FM + contrastive": (bc.CTR("fm", contrastive=bc.CL4CTR(beta=0)), SEEDS),
    "FM + CL4CTR, beta 0.02": (bc.CTR("fm", contrastive=bc.CL4CTR(beta=0.02)), SEEDS[:1]),
    "FwFM": (bc.CTR("fwfm"), SEEDS),
    "DeepFM": (bc.CTR("deepfm"), SEEDS),
    "FwFM + CL4CTR": (bc.CTR("fwfm", contrastive=bc.CL4CTR()), SEEDS[:1]),
    "LR": (bc.CTR("lr"), SEEDS[:1]),
    "DCN-V2": (bc.CTR("dcnv2"), SEEDS[:1]),
}
SETTINGS = [
    {"alpha": 0, "beta": 0},
    {},
    *({"mask": mask} for mask in ("random", "feature")),
    {"rate": 0.2},
    {"alpha": 1},
    {"beta": 0.02},
    {"encoder": "cross"},
]

# One epoch, timed over its steps alone, on tensors that are ready: faster than its own trainer.
PEER = """
import sys, time, pandas as pd, torch
from torch_rechub.basic.features import SparseFeature
from torch_rechub.models.ranking import DeepFM
rows = pd.read_parquet(sys.argv[1])
click = torch.tensor(rows.pop("click").to_numpy()).float()
codes = {name: torch.tensor(pd.factorize(rows[name])[0]) for name in rows}
fields = [SparseFeature(name, int(x.max()) + 1, 64) for name, x in codes.items()]
model = DeepFM(fields, fields, {"dims": [128, 128], "dropout": 0.2, "activation": "relu"})
optimiser = torch.optim.Adam(model.parameters(), 0.001, fused=True)
start = time.process_time()
for batch in torch.randperm(len(click)).split(1024):
    chances = model({name: x[batch] for name, x in codes.items()})
    optimiser.zero_grad()
    torch.nn.functional.binary_cross_entropy(chances, click[batch]).backward()
    optimiser.step()
print(len(click) / (time.process_time() - start))
"""


def timed_fit(model, rows, **options):
    start = time.process_time()
    post = model.fit(rows, progress=False, **options)
    return post, time.process_time() - start


def figures(post, rows):
    scores = post.score(rows)
    return {"auc": scores["auc"], "loss": -scores["log_likelihood"]}


def show(title, table):
    print(f"\n{title}\n{table.round(4).to_string()}", flush=True)


def ablation(train, valid, test, **_):
    """Training stops on the validation rows. The test rows decide nothing."""
    counts = [test[k].map(train[k].value_counts()).fillna(0) for k in test if k != "click"]
    rarest = pd.cut(np.min(counts, axis=0), [0, 10, 20, 40, 100, 500, np.inf], right=False)
    by_frequency = pd.DataFrame({"rows": rarest.value_counts()})
    for name, (model, seeds) in ABLATION.items():
        runs, losses = [], 0
        for seed in seeds:
            post, seconds = timed_fit(model, train, valid=valid, seed=seed)
            scores = {f"valid {k}": x for k, x in figures(post, valid).items()}
            runs.append(scores | figures(post, test) | {"seconds": seconds})
            losses -= np.log(np.abs(post.predict(test) + test.click - 1).clip(1e-6)) / len(seeds)
        show(f"{name}, {len(seeds)} seeds", pd.DataFrame(runs).agg(["mean", "min", "max"]))
        by_frequency[name] = losses.groupby(rarest, observed=False).mean()
    show("Test log loss by the training count of a row's rarest value", by_frequency)


def settings(train, valid, **_):
    """CL4CTR's settings one at a time, on a quarter of the training rows."""
    train, table = train.sample(frac=0.25, random_state=0), {}
    for changed in SETTINGS:
        model = bc.CTR("fm", contrastive=bc.CL4CTR(**changed))
        post, seconds = timed_fit(model, train, valid=valid[:20_000])
        table[str(changed)] = figures(post, valid[20_000:]) | {"seconds": seconds}
    show("Settings, on validation rows that did not stop the training", pd.DataFrame(table).T)


def speed(train, valid, folder, peer, **_):
    """A whole `fit` of one epoch: reading the frame and the last pass over it are counted too."""

    def rate(backbone, rows, valid=valid[:1000], **options):
        model = bc.CTR(backbone, epochs=1, **options)
        return len(rows) / timed_fit(model, rows, valid=valid)[1]

    def peer_rate():
        command = [peer, "-c", PEER, str(folder / "train.parquet")]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    rate("lr", train[:1000])  # torch's first call is slow
    table = {name: rate(name, train) for name in ("lr", "fm", "fwfm", "dcnv2")}
    for encoder, rows in (("mlp", 202_000), ("cross", 50_000), ("transformer", 16_384)):
        contrastive = bc.CL4CTR(encoder=encoder)
        table[f"fm + CL4CTR, {encoder}"] = rate("fm", train[:rows], contrastive=contrastive)
    turns = [(rate("deepfm", train), peer_rate()) for _ in range(3)]
    table["deepfm"], table["torch-rechub's DeepFM"] = np.median(turns, axis=0)
    ids = np.random.default_rng(0).integers(0, 750_000, (500_000, 3))
    many = pd.concat([train] * 3)[: len(ids)].assign(user=ids[:, 0], item=ids[:, 1], city=ids[:, 2])
    values = many.drop(columns="click").nunique().sum()
    table[f"fm, {values:,} values"] = rate("fm", many, many[:1000])
    show("Training rows per CPU second", pd.Series(table).round(-2).astype(int))


def update(train, valid, **_):
    train, model = train.sample(frac=1, random_state=0), bc.CTR()
    half, table = len(train) // 2, {}
    post = model.fit(train[:half], progress=False)
    table["half of the rows"] = figures(post, valid)
    for count in (10, 1000, 10_000, half):
        later = post.update(train[half : half + count], progress=False)
        table[f"updated with {count:,} more"] = figures(later, valid)
    for part in range(5):
        post = post.update(train[half + part :: 5], progress=False)
    table["updated with the rest in five parts"] = figures(post, valid)
    table["all rows at once"] = figures(model.fit(train, progress=False), valid)
    show("Updates, on the validation rows", pd.DataFrame(table).T)


def shop(seed, queries=400, docs=2000, pages=30_000):
    """Clicks on known pairs, clicks on pairs never shown, and every pair's relevance.

    Relevance depends on the brand, the price, and how the query's intent suits the category. The
    ranker knows relevance roughly. Half of the never-shown pairs have a new document.
    """
    rng = np.random.default_rng(seed)
    intent, category, brand = rng.integers(0, 8, queries), *rng.integers(0, [[8], [30]], (2, docs))
    price, fit, liking = rng.normal(size=docs), rng.normal(0, 0.5, (8, 8)), rng.normal(0, 0.3, 30)
    query = np.repeat(np.arange(queries), 30).reshape(queries, 30)
    doc = np.array([rng.choice(docs // 2, 30, replace=False) for _ in range(queries)])
    doc[:, 25:] += docs // 2
    score = -0.5 + fit[intent[query], category[doc]] + liking[brand[doc]] - 0.25 * price[doc]
    score += rng.normal(0, 0.25, (queries, 1)) + rng.normal(0, 0.3, score.shape)
    columns = {"query": query, "doc": doc, "intent": intent[query], "category": category[doc]}
    columns |= {"brand": brand[doc], "price": price[doc], "relevance": ndtr(score)}
    pairs = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    marginals = (score + rng.normal(0, 1, score.shape)).ravel()

    def log(count, choices):
        pool = 30 * rng.integers(0, queries, (count, 1)) + choices
        order = np.argsort(-marginals[pool] + rng.normal(0, 0.7, pool.shape))[:, :10]
        rows = pairs.take(np.take_along_axis(pool, order, 1).ravel()).reset_index(drop=True)
        rows["page"], rows["rank"] = rows.index // 10, rows.index % 10 + 1
        chance = rows.pop("relevance") * rows["rank"] ** -0.7
        return rows.assign(click=(rng.random(len(rows)) < chance).astype(int))

    return log(pages, np.arange(20)), log(5000, np.arange(20, 30)), pairs


def composition(**_):
    fields, runs = ["intent", "category", "brand", "price"], {}
    models = {
        "PBM": bc.PBM(),
        "CTR on the features": bc.CTR(fields=fields),
        "CTR on the features and the rank": bc.CTR(fields=[*fields, "rank"]),
        "PBM with that backbone": bc.PBM(backbone=bc.CTR(fields=fields)),
    }
    for seed in SEEDS:
        train, test, pairs = shop(seed)
        never_shown = pairs[pairs.index % 30 >= 20]
        for name, model in models.items():
            post, seconds = timed_fit(model, train)
            found = runs[name, seed] = figures(post, test) | {"seconds": seconds}
            if isinstance(model, bc.PBM):
                table = post.relevance(candidates=never_shown).merge(never_shown)
                found["relevance rmse"] = ((table["mean"] - table.relevance) ** 2).mean() ** 0.5
                found["90% cover"] = table.relevance.between(table.lower, table.upper).mean()
                table = post.relevance().merge(pairs)
                found["shown cover"] = table.relevance.between(table.lower, table.upper).mean()
                found["rank 10"] = post.propensities()["mean"].iloc[-1]
    show(f"Never-shown pairs; rank 10's propensity is {10**-0.7:.4f}", pd.DataFrame(runs).T)
    show("Means", pd.DataFrame(runs).T.groupby(level=0, sort=False).mean())


PARTS = {part.__name__: part for part in (ablation, settings, speed, update, composition)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FRAPPE")
    parser.add_argument("peer", metavar="PEER_PYTHON")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    given = parser.parse_args()
    data = {k: pd.read_parquet(given.folder / f"{k}.parquet") for k in ("train", "valid", "test")}
    for name in given.parts:
        PARTS[name](**data, folder=given.folder, peer=given.peer)

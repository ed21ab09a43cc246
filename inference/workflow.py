"""Time the workflow on one core, and see whether `compare` finds the model that made a log.

python inference/workflow.py
"""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import bayesclick as bc
from bayesclick.example import example_labels

MAKERS = {
    "PBM": (bc.PBM(), {"examination": lambda rank, _: rank**-0.7}),
    "UBM": (bc.UBM(), {"examination": lambda rank, last: (rank - last) ** -0.7}),
    "Cascade": (bc.Cascade(), {}),
    "CCM": (bc.CCM(), {"alpha1": 0.9, "alpha2": 0.6, "alpha3": 0.25}),
    "DBN": (bc.DBN(), {"gamma": 0.9}),
}
MODELS = [bc.PBM(), bc.UBM(), bc.Cascade(), bc.DCM(), bc.CCM(), bc.SDBN(), bc.DBN(), bc.GCM()]


def timed(name: str, job: Callable[[], object]) -> None:
    start = time.process_time()
    job()
    print(f"{name:48}{time.process_time() - start:6.2f} s", flush=True)


def fits(log: bc.ClickLog) -> dict[str, bc.Posterior]:
    return {type(model).__name__: model.fit(log, progress=False) for model in MODELS}


def speed() -> None:
    posts, million = fits(bc.example_log()), bc.example_log(1_000_000, seed=1)
    test, dbn = million.take(slice(100_000)), posts["DBN"]
    for name, post in posts.items():
        timed(f"{name} simulate, 1M pages", partial(post.simulate, million))
    timed("DBN simulate, 1M pages, hidden", partial(dbn.simulate, million, hidden=True))
    users, docs = bc.Simulator.from_posterior(dbn), dbn.relevance(query="tent")["doc"].to_numpy()
    timed("Simulator.simulate, 1M pages", partial(users.simulate, million))
    orders = np.random.default_rng(0).permuted(np.tile(docs, (1000, 1)), axis=1)[:, :10]
    timed("Simulator.page, 1,000 pages", lambda: [users.page("tent", page) for page in orders])
    four = {name: posts[name] for name in ("PBM", "UBM", "CCM", "DBN")}
    timed("compare, four models, 100k pages", partial(bc.compare, four, test))
    for job in (dbn.rank, dbn.check, dbn.calibration, dbn.to_arviz):
        timed(f"{job.__name__}, 100k pages", partial(job, test))


def recovery() -> None:
    rankings = bc.example_log(30_000)
    for name, (model, chances) in MAKERS.items():
        log = bc.Simulator(model, example_labels(), **chances).simulate(rankings)
        train, test = log.split(0.25)
        table = bc.compare(fits(train), test)
        gap, error = table.loc[name, ["elpd_diff", "dse"]]
        print(f"made by {name}: {table.index[0]} is first; maker's gap {gap:.1f} ± {error:.1f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "to_arviz kept")
    speed()
    recovery()

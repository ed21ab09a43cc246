"""Time every public call and command on two logs, one with ten times the pages and the pairs.

python inference/calls.py [PAGES]

Times are CPU seconds on one core. Commands run in this process, so they leave out the imports. A
call about one page should have a ratio near 1, and no call should have one far above 10.
"""

import contextlib
import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import torch
from matplotlib import pyplot

import bayesclick as bc
from bayesclick.cli import main as command_line
from bayesclick.experiments.worlds import simulate

Job = tuple[str, Callable[[], Any]]

PAGES, PAGES_A_QUERY = 2000, 25
CLASSIC = (bc.PBM, bc.UBM, bc.Cascade, bc.DCM, bc.CCM, bc.SDBN, bc.DBN, bc.GCM)
BRIEF_SECONDS, MOST_RUNS = 0.1, 15


def kept(results: dict[str, Any], name: str, job: Callable[[], Any]) -> Job:
    """A job whose result later jobs use."""
    return name, lambda: results.__setitem__(name, job())


def of_a_posterior(post: bc.Posterior, table: pd.DataFrame, test: bc.ClickLog) -> Iterator[Job]:
    page, relevance = table[table["page"] == table["page"].iloc[0]], post.relevance()
    query, docs, rankings = page["query"].iloc[0], page["doc"].tolist(), page.drop(columns="click")
    scores = relevance[["query", "doc"]].assign(score=relevance["upper"])
    labels = relevance[["query", "doc"]].assign(grade=(4 * relevance["mean"]).astype(int))
    yield "predict, one page", partial(post.predict, page)
    yield "predict, one page, unconditional", partial(post.predict, rankings, False)
    yield "predict_interval, one page", partial(post.predict_interval, page)
    yield "rank, one page", partial(post.rank, rankings)
    yield "chance_better", partial(post.chance_better, query, *docs[:2])
    yield "relevance, one query", partial(post.relevance, query=query)
    for name in (
        *("relevance", "weights", "propensities", "judgments", "ranker_data", "opportunities"),
        *("__repr__", "_repr_html_", "to_html"),
    ):
        yield name, getattr(post, name)
    for name in (
        *("predict", "predict_interval", "score", "simulate", "rank", "check", "calibration"),
        *("perplexity_by_rank", "click_weights", "to_arviz", "update"),
    ):
        yield name, partial(getattr(post, name), test)
    yield "estimates", partial(post.estimates, "attractiveness")
    yield "expected_clicks", partial(post.expected_clicks, scores, test)
    yield "ndcg", partial(post.ndcg, labels)
    yield "plots.ndcg", partial(bc.plots.ndcg, post, labels)
    yield "export", partial(post.export, "judgments.csv", "quepid")
    yield "save", partial(post.save, "post.bayesclick")
    yield "load", partial(bc.load, "post.bayesclick")
    users = bc.Simulator.from_posterior(post)
    yield "Simulator.from_posterior", partial(bc.Simulator.from_posterior, post)
    make = partial(bc.Simulator.from_labels, bc.DBN(), labels, gamma=0.9)
    yield "Simulator.from_labels", make
    yield "Simulator.rankings", partial(make().rankings, scores, len(test))
    yield "Simulator.simulate", partial(users.simulate, test)
    yield "Simulator.truth", partial(users.truth, test)
    yield "Simulator.page", partial(users.page, query, docs)


def of_the_library(table: pd.DataFrame) -> Iterator[Job]:
    fits: dict[str, Any] = {}
    log = bc.ClickLog(table)
    train, test = log.split(0.25)
    yield "ClickLog", partial(bc.ClickLog, table)
    yield "ClickLog.split", partial(log.split, 0.25)
    yield "ClickLog.to_pandas", log.to_pandas
    yield "read_log", partial(bc.read_log, "train.csv")
    yield "scan_log", lambda: list(bc.scan_log("train.csv"))
    yield "example_log", partial(bc.example_log, len(log))
    for model in (*CLASSIC, bc.Unified, bc.MF):
        yield kept(fits, f"{model.__name__}.fit", partial(model().fit, train, progress=False))
    post, cells = fits["Unified.fit"], fits["MF.fit"]
    yield "MF.update, 100 pages", partial(cells.update, test.take(slice(100)), progress=False)
    yield "CRF.fit", partial(bc.CRF(base=cells).fit, test, progress=False)
    yield "CTR.fit", partial(bc.CTR(fields=["query", "doc", "rank"]).fit, test, progress=False)
    yield "compare", partial(bc.compare, {"dbn": fits["DBN.fit"], "unified": post}, test)
    yield from of_a_posterior(post, table, test)
    for name in ("relevance", "propensities", "weights", "elbo"):
        yield f"plots.{name}", partial(getattr(bc.plots, name), post)
    for name in ("check", "calibration", "perplexity_by_rank"):
        yield f"plots.{name}", partial(getattr(bc.plots, name), post, test)
    yield "plots.examination", partial(bc.plots.examination, fits["UBM.fit"])
    comparison = bc.compare({name: fits[name] for name in ("PBM.fit", "DBN.fit")}, test)
    yield "plots.comparison", partial(bc.plots.comparison, comparison)


def of_the_commands(table: pd.DataFrame) -> Iterator[Job]:
    def run(line: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            command_line(line.split(), standalone_mode=False)

    pairs = table[["query", "doc"]].drop_duplicates()
    pairs.assign(score=-pairs.index).to_csv("scores.csv", index=False)
    for line in (
        "inspect train.csv",
        "fit train.csv --model dbn",
        "update train.bayesclick test.csv",
        "compare train.csv --model pbm,dbn",
        "predict post.bayesclick test.csv",
        "simulate post.bayesclick test.csv",
        "export post.bayesclick --format quepid",
        "evaluate post.bayesclick test.csv --scores scores.csv",
        "report post.bayesclick test.csv",
        "demo",
    ):
        yield f"bayesclick {line.split()[0]}", partial(run, line)


def seconds(job: Callable[[], Any]) -> float:
    """One run; or for a brief job, the median of several."""
    times: list[float] = []
    while sum(times) < BRIEF_SECONDS and len(times) < MOST_RUNS:
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
        pyplot.close("all")
    return float(np.median(times))


def measured(pages: int) -> dict[str, float]:
    table = simulate("dbn", pages=pages, queries=pages // PAGES_A_QUERY, seed=0).log
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, part in zip(("train", "test"), bc.ClickLog(table).split(0.25), strict=True):
            part.to_pandas().to_csv(f"{name}.csv", index=False)
        times = {name: seconds(job) for name, job in of_the_library(table)}
        return times | {name: seconds(job) for name, job in of_the_commands(table)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    bc.CTR().fit(bc.example_log(20), progress=False)  # the imports, which no call should pay for
    bc.PBM().fit(bc.example_log(20), progress=False).to_arviz()
    size = int(sys.argv[1]) if sys.argv[1:] else PAGES
    small, large = measured(size), measured(10 * size)
    print(f"| Call | {size:,} pages | {10 * size:,} pages | Ratio |\n|---|---|---|---|")
    for name in sorted(large, key=large.__getitem__, reverse=True):
        first, second = small[name], large[name]
        print(f"| `{name}` | {first:.4f} | {second:.4f} | {second / first:.1f} |")

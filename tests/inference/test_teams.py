"""A distributed fit ends as one process's does. Threads stand in for the processes."""

import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.data.readers import source
from bayesclick.data.readers.tables import parquet
from bayesclick.inference import sharding, state, stream, train
from bayesclick.inference.threads import in_threads
from bayesclick.inference.visitors.history import session_history
from bayesclick.inference.visitors.screening import BOTS

LOG = bc.example_log(900, visitors=True).to_pandas().astype({"doc": str, "query": str})
PLAIN = LOG[["page", "query", "doc", "rank", "click"]]


@pytest.fixture
def together(monkeypatch):
    """Runs `job(rank)` in each member of a team, and gives their results."""
    member = threading.local()
    monkeypatch.setattr(train, "ProcessCollective", lambda: member.team)

    def run(job, size=3):
        def joined(team):
            member.team = team
            return job(team.rank)

        return in_threads(joined, size)

    return run


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(state, "chunks", partial(source.chunks, rows=3000))
    monkeypatch.setattr(stream, "_POOLED_RESULTS", 1)
    monkeypatch.setattr(stream, "_REPLAY_RESULTS", 0)


def written(folder, *tables):
    folder.mkdir(exist_ok=True)
    for i, table in enumerate(tables):
        table.to_parquet(folder / f"{i}.parquet", row_group_size=100, index=False)
    return folder


def by_query(post):
    fit = post.state
    counts = fit.memory.page_counts._asdict() | {"private": fit.searches.private}
    queries = fit.encoder.ids("query", np.arange(len(fit.searches.count)))
    return pd.DataFrame({k: v for k, v in counts.items() if len(v)}, index=queries).sort_index()


def assert_alike(shared, alone, sds=0.1):
    assert shared.model == alone.model and shared.report == alone.report
    assert shared.state.pages == alone.state.pages
    assert shared.state.impressions == alone.state.impressions
    pd.testing.assert_frame_equal(by_query(shared), by_query(alone))
    ours, its = (x.relevance().set_index(["query", "doc"]).sort_index() for x in (shared, alone))
    pd.testing.assert_series_equal(ours["impressions"], its["impressions"])
    assert ((ours["mean"] - its["mean"]) / its["sd"]).abs().mean() < sds
    assert (ours["sd"] / its["sd"]).median() == pytest.approx(1, abs=sds)


def with_a_bot(log):
    bot = log["page"] % 9 == 0
    return log.assign(
        user=log["user"].astype(str).mask(bot, "bot"), click=log["click"].mask(bot, 1)
    )


SHAPES = {
    "pages cut between files": lambda: [PLAIN[:2504], PLAIN[:0], PLAIN[2504:]],
    "ids that start again": lambda: [PLAIN[:5000], PLAIN[5000:].eval("page = page - 500")],
    "files that overlap": lambda: [PLAIN[:6000], PLAIN[4000:]],
    "a run repeated under reused ids": lambda: [
        PLAIN[:4000],
        pd.concat([PLAIN[4000:6000].eval("page = page - 400"), PLAIN[2000:4000]]),
    ],
    "ranks from 0 in one file": lambda: [PLAIN[:5000].eval("rank = rank - 1"), PLAIN[5000:]],
    "satisfied in one file": lambda: [PLAIN[:7000], PLAIN[7000:].eval("satisfied = click")],
    "scattered": lambda: [PLAIN.sample(frac=1, random_state=0)],
    "lists": lambda: [PLAIN.groupby(["page", "query"])[["doc", "click"]].agg(list).reset_index()],
    "clicks without pages": lambda: [PLAIN, PLAIN[PLAIN["click"] > 0][:5].eval("page = -1 - page")],
    "fewer pages than members": lambda: [
        PLAIN[PLAIN["page"] == PLAIN["page"][PLAIN["click"].argmax()]]
    ],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_team_takes_in_what_one_process_does(shape, together, tmp_path):
    folder = written(tmp_path / "log", *SHAPES[shape]())
    shared = together(lambda _: bc.PBM().fit(folder, distributed=True))
    assert_alike(shared[0], bc.PBM().fit(folder))
    assert len({train.storage.checksum(post.state) for post in shared}) == 1


@pytest.mark.parametrize("passes", [None, 1])
def test_features_and_pooled_tables(passes, together):
    model, days = bc.GCM(doc=["price", "category"], user="device"), [LOG[:20], LOG[20:3000]]
    shared = together(lambda _: model.fit(days, distributed=True, passes=passes))[0]
    alone = model.fit(days, passes=passes)
    assert_alike(shared, alone, sds=0.2)
    assert shared.state.encoder.scalings["price"] == pytest.approx(
        alone.state.encoder.scalings["price"]
    )


def test_the_signs_of_other_behaviour_span_the_shares():
    log = bc.example_log(7000, visitors=True)
    start = state.FitState.start(bc.PBM())
    alone = stream.admitted(start, log)[0].memory.survey
    shared = in_threads(lambda team: stream.admitted(start, log.share(team))[0].memory.survey, 8)[0]
    assert shared.screened == alone.screened == 6000
    np.testing.assert_allclose([shared.drift, shared.stopping], [alone.drift, alone.stopping])


def test_totals(together):
    totals = PLAIN.groupby(["query", "doc"], as_index=False).agg(
        position=("rank", "mean"), impressions=("rank", "size"), clicks=("click", "sum")
    )
    shared = together(lambda _: bc.PBM().fit([totals, totals], distributed=True))[0]
    assert_alike(shared, bc.PBM().fit([totals, totals]))


def test_bots_and_sessions_span_the_shares(together, tmp_path):
    folder = written(tmp_path / "log", with_a_bot(LOG).sort_values(["query", "page", "rank"]))
    shared = together(lambda _: bc.Unified().fit(folder, distributed=True), 2)[0]
    alone = bc.Unified().fit(folder)
    assert shared.report[BOTS] == 100
    assert_alike(shared, alone, sds=0.3)  # as far as two seeds lie apart on so small a log

    log = bc.read_log(folder)
    shares = in_threads(lambda team: session_history(log.share(team)), 4)
    for name, values in session_history(log).items():
        assert values.any()
        np.testing.assert_array_equal(np.concatenate([each[name] for each in shares]), values)


def test_no_page_counts_twice_whoever_saw_it_first(together, small_chunks, tmp_path):
    first, both = written(tmp_path / "a", PLAIN[:6000]), written(tmp_path / "b", PLAIN)
    alone, shared = (
        bc.PBM().fit(first),
        together(lambda _: bc.PBM().fit(first, distributed=True))[0],
    )
    for post in together(lambda _: alone.update(both, distributed=True))[0], shared.update(both):
        assert post.state.pages == 900 and post.report == {"repeated pages, left out": 600}


def test_a_refusal_reaches_every_member(together, tmp_path):
    post = bc.PBM().fit(PLAIN[:6000])
    wrong = PLAIN[6000:].assign(click=lambda x: x["click"].mask(x.index == 8990, -1))
    cases = {
        "unlike those before": [PLAIN[6000:].assign(click=0)] * 3,
        "0.parquet, row 2991": [wrong] * 3,
        "different logs": [PLAIN[6000:], PLAIN[6000:], PLAIN[6000:].eval("click = 1 - click")],
    }
    for message, logs in cases.items():
        folders = [written(tmp_path / str(rank), log) for rank, log in enumerate(logs)]

        def refused(rank, folders=folders):
            with pytest.raises(bc.DataError) as caught:
                post.update(folders[rank], distributed=True)
            return str(caught.value)

        assert all(message in each for each in together(refused))


def test_a_team_resumes_from_its_checkpoint(together, small_chunks, tmp_path):
    days = [written(tmp_path / "a", PLAIN[:6000]), written(tmp_path / "b", PLAIN[6000:])]

    def fit(logs, **options):
        return together(lambda _: bc.PBM().fit(logs, distributed=True, **options), 2)[0]

    fit(days[:1], checkpoint=tmp_path / "checkpoint")
    resumed = fit(days, checkpoint=tmp_path / "checkpoint")
    whole = fit(days, checkpoint=tmp_path / "other")
    np.testing.assert_allclose(resumed.predict(PLAIN), whole.predict(PLAIN), atol=1e-12)
    with pytest.raises(bc.DataError, match="not a checkpoint of this fit"):
        fit(days[::-1], checkpoint=tmp_path / "checkpoint")


@pytest.mark.parametrize("size", [2, 4, 8])
def test_each_member_reads_and_fits_only_its_share(size, together, monkeypatch, tmp_path):
    read, fitted, within, update = [], [], parquet._within, sharding.update

    def counting_records(file, records, batch, columns):
        read.extend([len(records)] * ("doc" in columns and len(records) != 1000))
        return within(file, records, batch, columns)

    def counting_results(guide, model, rows, *rest):
        fitted.append(rows.starts[-1])
        return update(guide, model, rows, *rest)

    monkeypatch.setattr(parquet, "_within", counting_records)
    monkeypatch.setattr(sharding, "update", counting_results)
    folder = written(tmp_path / "log", PLAIN)
    together(lambda _: bc.PBM().fit(folder, distributed=True, passes=2), size)
    assert read == [len(PLAIN) // size] * size
    assert sum(fitted) == len(PLAIN) and max(fitted) < 1.2 * len(PLAIN) / size

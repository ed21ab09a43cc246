"""A posterior reads a new log as it read the earlier ones."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesclick as bc
from bayesclick.cli import main

LOG = bc.example_log(600).to_pandas()[["page", "query", "doc", "rank", "click"]]
LOG = LOG.astype({"query": str, "doc": str}).sort_values(
    ["page", "doc"]
)  # so the rows do not tell the ranks
MONDAY, TUESDAY = LOG[:3000], LOG[3000:]
NAMES = {"page": "search", "query": "phrase", "doc": "sku", "rank": "slot", "click": "hit"}


def theirs(table):
    """With other names, and ranks from 0."""
    return table.assign(rank=table["rank"] - 1).rename(columns=NAMES)


def run(command):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def same(post, other):
    found, expected = (
        x.relevance().set_index(["query", "doc"]).sort_index() for x in (post, other)
    )
    assert found.index.equals(expected.index)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.fixture(scope="module")
def plain():
    return bc.PBM().fit(MONDAY)


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "post"
    bc.PBM().fit(bc.ClickLog(theirs(MONDAY), **NAMES)).save(path)
    return bc.load(path)


def test_every_method_uses_the_columns_and_the_rank_base(post, plain, tmp_path):
    lower = TUESDAY.query("rank > 1")
    theirs(lower).to_parquet(tmp_path / "day.parquet")
    for day in (theirs(lower), tmp_path / "day.parquet"):
        np.testing.assert_allclose(post.predict(day), plain.predict(lower), atol=1e-4)
    day = theirs(lower)
    same(post.update(iter([day[:900], day[900:]])), plain.update(lower))
    for method in ("score", "click_weights", "calibration", "perplexity_by_rank", "check"):
        found, expected = (getattr(x, method)(log) for x, log in ((post, day), (plain, lower)))
        found, expected = (pd.DataFrame(x).select_dtypes("number") for x in (found, expected))
        np.testing.assert_allclose(found, expected, atol=0.02, rtol=0.01)
    assert post.simulate(day.drop(columns="hit")).rank.min() == 2
    assert len(bc.compare({"theirs": post, "plain": plain}, day)) == 2


def test_options_that_are_given_win_and_are_kept(post, plain):
    day = theirs(TUESDAY).rename(columns={"phrase": "text"})
    with pytest.raises(bc.DataError, match="no column 'phrase'"):
        post.update(day)
    later = post.update(bc.scan_log(day, query="text"))
    same(later, plain.update(TUESDAY))
    assert later.score(day)["pages"] == 300


def test_a_standard_name_that_is_given_is_kept_too(post):
    both = theirs(TUESDAY).assign(query=TUESDAY["query"], phrase="stale")
    later = post.update(bc.scan_log(both, query="query"))
    assert "stale" not in set(
        later.update(both.assign(search=-both["search"])).relevance()["query"]
    )


@pytest.mark.parametrize("role", ["query", "rank"])
def test_a_log_that_was_read_without_a_usual_column_is_refused(post, role):
    names = {other: name for other, name in NAMES.items() if other != role}
    with pytest.raises(bc.DataError, match=f"read without {role}='{NAMES[role]}'"):
        post.predict(bc.ClickLog(theirs(TUESDAY), **names))


def test_our_own_tables_are_read_as_we_wrote_them(post, plain):
    from_zero = bc.PBM().fit(MONDAY.assign(rank=MONDAY["rank"] - 1))
    for each in (post, from_zero):
        np.testing.assert_allclose(each.predict(TUESDAY), plain.predict(TUESDAY), atol=1e-4)
        assert each.simulate(each.rank(top=3)).rank.max() == 3
    assert "ranks from 1" in from_zero.update(TUESDAY).notes[0]
    told = bc.scan_log(TUESDAY.query("rank < 4"), first_rank=1)
    assert from_zero.simulate(told).rank.max() == 3


def test_the_command_line_remembers_too(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, day in (("mon", MONDAY), ("tue", TUESDAY)):
        theirs(day).assign(café=1).to_csv(f"{name}.csv", index=False, sep="|", encoding="cp1252")
    flags = " ".join(f"--{role} {name}" for role, name in NAMES.items())
    run(f"fit mon.csv --model pbm --encoding cp1252 --separator | {flags}")
    run("update mon.bayesclick tue.csv")
    same(bc.load("tue.bayesclick"), plain.update(TUESDAY))
    run("predict mon.bayesclick tue.csv")
    run("compare tue.csv mon.bayesclick tue.bayesclick")
    run("simulate tue.bayesclick tue.csv")
    run("update tue.bayesclick tue.simulated.csv -o more.bayesclick")
    more = bc.load("more.bayesclick")
    assert (more.state.pages, len(more.propensities())) == (900, 10)
    assert len(more.relevance()) == len(bc.load("tue.bayesclick").relevance())


def test_short_simulated_pages_keep_their_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from_zero = LOG.assign(rank=LOG["rank"] - 1)
    from_zero.to_csv("log.csv", index=False)
    from_zero.query("rank < 3").to_csv("top.csv", index=False)
    run("fit log.csv --model pbm")
    run("simulate log.bayesclick top.csv")
    assert bc.load("log.bayesclick").simulate("top.simulated.csv").rank.max() == 3


def test_formats_and_actions_are_remembered(tmp_path):
    def sessions(first):
        lines = [
            f"{i}\t0\tQ\t7\t0\t1\t2\n{i}\t1\tC\t{i % 2 + 1}\n" for i in range(first, first + 9)
        ]
        (tmp_path / f"{first}.txt").write_text("".join(lines))
        return tmp_path / f"{first}.txt"

    post = bc.PBM().fit(bc.scan_log(sessions(0), "yandex")).update(sessions(9))
    post.simulate(sessions(18)).to_pandas().to_csv(tmp_path / "ours.csv", index=False)
    assert post.update(tmp_path / "ours.csv").state.pages == 27

    def events(name):
        search = {"query_id": name, "user_query": "tea", "query_response_hit_ids": ["a", "b"]}
        tap = {"query_id": name, "action_name": "tap"}
        tap["event_attributes"] = {"object": {"object_id": "b"}}
        (tmp_path / name).write_text(f"{json.dumps(search)}\n{json.dumps(tap)}\n")
        return tmp_path / name

    post = bc.PBM().fit(bc.read_log(events("mon.ndjson"), click_actions=["tap"]))
    assert post.update(events("tue.jsonl")).relevance()["clicks"].sum() == 2


def test_flat_tables_remember_their_outcome(tmp_path):
    for name, day in (("mon", MONDAY), ("tue", TUESDAY)):
        day.rename(columns={"click": "y"}).to_csv(tmp_path / f"{name}.csv", index=False)
    model = bc.CTR("lr", fields=["rank"], epochs=1)
    post = model.fit(bc.scan_log(tmp_path / "mon.csv", click="y"))
    assert post.update(tmp_path / "tue.csv").state.pages == 6000

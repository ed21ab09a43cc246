"""Files of one log that repeat each other, hold late clicks, or count ranks differently."""

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.overview import without_lone_clicks
from bayesclick.data.readers.source import chunks, read_log
from bayesclick.errors import DataError

COLUMNS = ["query", "doc", "rank", "click"]


def day(pages, seed=0, first=0):
    """Every page of a query shows the same four results, so only clicks tell pages apart."""
    rng = np.random.default_rng(seed)
    page, rank = np.arange(pages).repeat(4) + first, np.tile([1, 2, 3, 4], pages)
    click = (rng.random(len(page)) < 0.2).astype(int)
    return pd.DataFrame(
        {"page": page, "query": page % 3, "doc": rank + 10, "rank": rank, "click": click}
    )


@pytest.fixture(params=["whole", "streamed"])
def read(request, tmp_path):
    def reading(*files, **options):
        for number, frame in enumerate(files):
            frame.to_csv(tmp_path / f"{number}.csv", index=False)
        if request.param == "whole":
            log = read_log(tmp_path, **options)
            return log, log.report
        logs = list(chunks(tmp_path, 150, **options))
        return ClickLog.concat(logs), pd.DataFrame([x.report for x in logs]).sum().to_dict()

    return reading


def results(log):
    frame = log.to_pandas() if isinstance(log, ClickLog) else log
    return sorted(
        tuple(sorted(map(tuple, page[COLUMNS].values))) for _, page in frame.groupby("page")
    )


def test_overlapping_exports_count_each_result_once(read):
    whole = day(100)
    log, report = read(whole[:242], whole[161:], whole[161:])  # the cuts fall within pages
    assert results(log) == results(whole)
    assert report == {"repeated results, counted once": 81 + 239}


@pytest.mark.parametrize("late_pages", [1, 30])
def test_late_clicks_join_their_pages_whichever_file_comes_first(read, late_pages):
    days = [day(50, seed, 50 * seed).assign(time=seed) for seed in range(3)]
    late = [x[x["click"] == 1][-late_pages:] for x in days[:2]]
    early = [
        x.assign(click=x["click"].mask(x.index.isin(y.index), 0))
        for x, y in zip(days, late, strict=False)
    ]
    log, report = read(
        pd.concat([late[1].assign(time=9), days[2]]),
        early[0],
        pd.concat([late[0].assign(time=9), early[1]]),
    )
    assert results(log) == results(pd.concat(days))
    assert sum(report.values()) == 2 * late_pages


def test_predictions_for_a_stream_have_no_holes_where_repeats_were(tmp_path, monkeypatch):
    whole = day(100)
    whole[:240].to_parquet(tmp_path / "a.parquet")
    whole[160:].to_parquet(tmp_path / "b.parquet")
    post = bc.PBM().fit(whole)
    monkeypatch.setattr(chunks, "__defaults__", (150,))
    np.testing.assert_allclose(post.predict(tmp_path), post.predict(whole))


def test_ids_that_start_again_stay_apart_beside_a_repeated_day(read):
    log, _ = read(
        day(60, 0), day(60, 1), day(60, 0)[100:], day(1, 0).assign(page=59, query=2, doc=0)
    )
    assert len(log) == 121


def test_like_pages_at_other_times_or_alone_in_a_file_are_new(read):
    log, _ = read(day(20).assign(time=1), day(20).assign(time=2))
    assert len(log) == 40
    assert len(read(day(20), day(20)[:4])[0]) == 21


def test_pages_keep_their_written_ids(tmp_path):
    for seed in range(2):
        day(30, seed)[::-1].to_parquet(tmp_path / f"{seed}.parquet")
    log = read_log(tmp_path).take([0, 59])
    assert log.page_ids.to_pylist() == ["0.parquet:29", "1.parquet:0"]
    assert (log.written_ids.to_pylist(), log.page_files.tolist()) == ([29, 0], [0, 1])


def test_repeats_within_one_table_are_merged_but_two_pages_under_one_id_are_not():
    frame = day(30)
    log = ClickLog(pd.concat([frame.assign(click=0)[:50], frame]))
    assert log.to_pandas().to_dict("list") == frame.to_dict("list")
    assert log.report["late clicks, joined to their pages"] == frame["click"][:50].sum()
    with pytest.raises(DataError, match="two results at rank"):
        ClickLog(pd.concat([frame, day(30, 1)]))


def test_a_late_click_whose_page_is_absent_never_becomes_a_page():
    before, today = day(100), day(100, 1, 100)
    late = before[before["click"] == 1]
    log = without_lone_clicks(ClickLog(pd.concat([late, today])))
    assert results(log) == results(today)
    assert log.report == {"clicks whose page is not in the log, left out": len(late)}
    assert not len(without_lone_clicks(ClickLog(late), Encoder().encode(ClickLog(today))[1]))
    post = bc.PBM().fit(before.assign(click=before["click"] * (before["page"] < 90)))
    post = post.update(pd.concat([late[late["page"] >= 90], today]))
    assert (post.state.pages, post.state.impressions) == (200, 800)
    for real in (late[late["rank"] == 1], before[before["rank"] == 3]):  # short pages do occur
        log = ClickLog(pd.concat([real, today]))
        assert len(without_lone_clicks(log)) == len(log)


@pytest.mark.parametrize("options", [{}, {"first_rank": 1}])
def test_a_stray_rank_of_zero_moves_only_its_own_page(read, options):
    frame = day(50)
    stray = frame.assign(rank=frame["rank"] - (frame["page"] == 7) - (frame.index == 80))
    log, report = read(stray, **options)
    assert results(log) == results(frame) == results(ClickLog(stray, **options))
    assert (log.first_rank, list(report.values())) == (1, [2])


def test_files_with_different_bases_are_each_read_their_own_way(read):
    days = [day(40, seed, 40 * seed) for seed in range(3)]
    from_zero = days[1].assign(rank=days[1]["rank"] - 1)
    log, report = read(days[0], from_zero[:81], from_zero[81:], days[2])
    assert results(log) == results(pd.concat(days))
    assert (log.first_rank, list(report.values())) == (None, [2])
    with pytest.raises(DataError, match=r"1\.csv counts ranks from 0, but 0\.csv"):
        read(page=None)
    with pytest.raises(DataError, match=r"Ranks count from 0 and from 1.*0\.csv"):
        read(clicks=days[0][["page", "doc"]])


def test_a_small_file_without_the_top_follows_a_log_whose_pages_often_lack_it(read):
    frame = day(60).eval("rank = rank - 1").query("rank > 0 or page % 2 == 0")
    log, _ = read(frame.query("page < 59"), frame.query("page == 59"))
    assert (log.first_rank, log.take([-1]).rank.tolist()) == (0, [2, 3, 4])

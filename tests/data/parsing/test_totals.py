import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from bayesclick.cli import main
from bayesclick.data.encoder import Encoder
from bayesclick.data.log import ClickLog
from bayesclick.data.overview import overview
from bayesclick.data.readers.flat import cell_logs
from bayesclick.data.readers.source import chunks, read_log, scan_log
from bayesclick.errors import DataError

TOTALS = pd.DataFrame(
    {
        "query": ["tea", "tea", "jam"],
        "doc": ["/a", "/a", "/b"],
        "rank": [1, 2, 1],
        "impressions": [1200, 50, 7],
        "clicks": [300, 5, 0],
    }
)
REPORT = (
    "Keyword report\r\n1 January 2024 - 31 January 2024\r\n"
    "Status\tKeyword\tAd\tImpr.\tClicks\tCTR\tCost\tConv.\r\n"
    'Enabled\ttotal gym\ta\t"1,109"\t35\t3.2%\t$12.50\t"1,200"\r\n'
    'Enabled\ttotal\t007\t"12,000"\t60\t0.5%\t"$1,300.00"\t3\r\n'
    "Paused\that\ta\t --\t --\t --\t --\t --\r\n"
    'Total: Keywords\t --\t --\t"13,109"\t95\t0.7%\t"$1,312.50"\t"1,203"\r\n'
    '\tTotal\t\t"20,000"\t99\t0.5%\t"$2,000.00"\t"1,300"\r\n'
)
CELLS = {"query": "keyword", "doc": "ad", "click": "click"}


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (TOTALS, {}),
        (TOTALS.assign(page=range(3)), {"click": "clicks"}),
        (TOTALS.assign(page=1).rename(columns={"clicks": "click"}), {}),
        (TOTALS.set_axis(["Top queries", "Page", "Position", "Impr.", "Clicks"], axis=1), {}),
        (
            TOTALS.set_axis(["query", "doc", "rank", "n", "k"], axis=1),
            {"impressions": "n", "click": "k"},
        ),
    ],
)
def test_totals_are_found_and_read_back(tmp_path, frame, options):
    frame.to_csv(tmp_path / "log.csv", index=False)
    streamed = ClickLog.concat(list(chunks(tmp_path, 2, features=[], **options)))
    for log in (ClickLog(frame, **options), read_log(tmp_path, **options), streamed):
        assert log.lone_results and not log.has_page_ids
        for each in (log, ClickLog(log.to_pandas())):
            assert each.to_pandas()[list(TOTALS)].to_dict("list") == TOTALS.to_dict("list")
    rows = Encoder().encode(log)[1]
    assert rows.pair_counts()[:2].tolist() == [[1250, 7], [305, 0]]


@pytest.mark.parametrize(("page", "click"), [([1, 1, 2], [2, 1, 1]), ([1, 2, 3], [0, 1, 1])])
def test_a_log_of_pages_may_have_a_feature_called_impressions(page, click):
    log = ClickLog(TOTALS.drop(columns="clicks").assign(page=page, click=click))
    assert log.impressions is None and list(log.features) == ["impressions"]


def test_search_console_has_average_positions_and_perhaps_no_documents(tmp_path):
    (tmp_path / "Queries.csv").write_text(
        "Top queries,Clicks,Impressions,CTR,Position\n"
        "tea,10,100,10%,2.3\njam,0,4,0%,1\npie,0,0,0%,0\n"
    )
    log = read_log(tmp_path)
    assert (log.rank.tolist(), log.doc.values.to_pylist()) == ([2, 1], [""])
    assert log.report == {"rows with no impressions, left out": 1}
    shared = log.at_whole_ranks()
    assert shared.rank.tolist() == [2, 1, 3]
    np.testing.assert_allclose([shared.impressions, shared.click], [[70, 4, 30], [7, 0, 3]])
    facts = overview([log])
    printed = CliRunner().invoke(main, ["inspect", str(tmp_path)], catch_exceptions=False).output
    assert "2 rows, 104 impressions" in printed and "Clicks: 10, on 9.6%" in printed
    assert (facts["impressions"], facts["clicks"], facts["fit_to_model"]) == (104, 10, True)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (TOTALS.assign(clicks=[3, 51, 0]), "Row 1.*more clicks than impressions"),
        (TOTALS.assign(impressions=[1200, None, 7]), "Row 1.*'impressions' is empty"),
        (TOTALS.assign(impressions=["1200", "50", "few"]), "Row 2.*'few'"),
        (TOTALS.rename(columns={"doc": "sku"}).assign(page=range(3)), "no column 'doc'.*'sku'"),
        (TOTALS.assign(satisfied=1), "satisfied=None"),
    ],
)
def test_bad_totals_are_refused(frame, message):
    with pytest.raises(DataError, match=message):
        ClickLog(frame)


@pytest.mark.parametrize("reader", ["log", "cells", "fields", "frame"])
def test_an_ad_consoles_report_needs_no_option(tmp_path, reader):
    path = tmp_path / "report.csv"
    path.write_bytes(REPORT.encode("utf-16"))
    if reader == "log":
        log = read_log(path)
    elif reader == "frame":
        (log,) = cell_logs(pd.read_csv(path, sep="\t", skiprows=2, encoding="utf-16"), CELLS)
    else:
        (log,) = cell_logs(path, CELLS if reader == "cells" else {"click": "click"})
    assert (log.impressions.tolist(), log.click.tolist()) == ([1109, 12000, 0], [35, 60, 0])
    assert log.report["total rows, left out"] == 2
    keywords = log.features["Keyword"] if reader == "fields" else log.to_pandas()["query"]
    assert keywords.tolist() == ["total gym", "total", "hat"]
    np.testing.assert_allclose(log.features[["CTR", "Cost"]][:2], [[0.032, 12.5], [0.005, 1300]])
    assert reader == "frame" or log.features["Conv."][0] == 1200


@pytest.mark.parametrize(
    ("last", "kept"), [(("Total", 30), 2), (("total", 31), 3), (("Total: all", 99), 2)]
)
def test_a_table_of_keywords_alone_knows_a_total_by_its_sum(last, kept):
    frame = pd.DataFrame([("total gym", 10), ("hat", 20), last], columns=["keyword", "impressions"])
    (log,) = cell_logs(frame.assign(clicks=1), CELLS, optional=("doc",))
    assert len(log) == kept


def test_keywords_that_look_like_totals_stay():
    keywords = ["hat", "total: war", "cap", "total gym", "colgate total", "hat Total"]
    frame = pd.DataFrame({"keyword": keywords, "ad": [*"aaaaa", None], "impr.": 9, "clicks": 1})
    (log,) = cell_logs(frame.assign(cost=[1, 1, 1, None, None, 1]), CELLS)
    assert log.query.decode().to_pylist() == keywords[:-1]


def test_cells_may_come_as_pages_and_their_fields_as_lists(tmp_path):
    pages = pd.DataFrame({"query": ["tea"], "doc": [["a", "b"]], "click": [[0, 1]]})
    (log,) = cell_logs(pages, CELLS)
    assert (log.doc.decode().to_pylist(), log.click.tolist()) == (["a", "b"], [False, True])
    tagged = pd.DataFrame({"tags": [["red", "new"], []], "click": [0, 1]})
    tagged.to_parquet(tmp_path / "rows.parquet")
    for source in (tagged, scan_log(tmp_path)):
        (log,) = cell_logs(source, {"click": "click"})
        assert list(map(list, log.features["tags"])) == [["red", "new"], []]

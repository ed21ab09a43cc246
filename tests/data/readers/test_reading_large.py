"""The shortcuts that only logs of thousands of rows take give the plain way's results."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bayesclick.data.log import ClickLog
from bayesclick.data.readers import paths
from bayesclick.data.readers.source import read_log
from bayesclick.errors import DataError


def results(pages=300, length=10):
    rng = np.random.default_rng(0)
    page = np.repeat(rng.permutation(pages), length)
    return pd.DataFrame(
        {
            "page": page,
            "query": page % 7,
            "doc": np.tile(np.arange(length), pages) + page % 5 * length,
            "rank": np.tile(np.arange(length) + 1, pages),
            "click": rng.integers(0, 2, len(page)),
        }
    )


def with_text_ids(frame):
    return frame.assign(**{n: n + frame[n].astype(str) for n in ("page", "query", "doc")})


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["str", "object", "category", "chunks"])
def test_text_ids_of_any_type_come_back_as_they_went_in(kind, shuffled):
    frame = with_text_ids(results())
    if shuffled:
        frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    if kind == "chunks":
        table = pa.table(frame)
        source = pa.concat_tables([table[:0], table[:1234], table[:0], table[1234:]])
    else:
        source = frame.astype(dict.fromkeys(["page", "query", "doc"], kind))
    log = ClickLog(source)
    assert log.page_ids.to_pylist() == list(frame["page"].unique())
    assert log.to_pandas().to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize(
    "last",
    [{}, {"doc": "007"}, {"doc": 2**64}, {"size": 2.5}, {"size": -1}, {"size": "XL"}, {"new": 1}],
)
def test_a_late_json_record_is_read_as_an_early_one_is(tmp_path, last):
    records = results().assign(size=3).to_dict("records")
    records[-1] |= last
    logs = []
    for ordered in (records, records[::-1]):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in ordered))
        logs.append(read_log(path).to_pandas())
    pd.testing.assert_frame_equal(logs[0], logs[1][::-1].reset_index(drop=True))
    for name, value in last.items():
        assert str(logs[0][name].iloc[-1]) == str(value)


def test_a_late_rounded_id_is_found(tmp_path):
    frame = with_text_ids(results())
    frame.loc[2500, "doc"] = "1.23457E+18"
    frame.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(DataError, match=r"row 2502.*rounded"):
        read_log(tmp_path / "log.csv")


@pytest.mark.parametrize("last_doc", ["7", "A-7"])
def test_clicks_meet_ids_that_may_turn_to_text_in_a_later_block(tmp_path, monkeypatch, last_doc):
    monkeypatch.setattr(paths, "BLOCK_BYTES", 1 << 15)
    frame = results(100, 70).astype({"doc": str})
    frame.loc[len(frame) - 1, ["doc", "click"]] = last_doc, 1
    frame.loc[len(frame) - 70 : len(frame) - 2, "doc"] += "000"
    shown = frame.drop(columns="click")
    pd.concat([shown, shown.iloc[[0, 31, 32, 69]]]).to_csv(tmp_path / "shown.csv", index=False)
    clicks = frame.loc[frame["click"] == 1, ["page", "doc"]]
    unshown = frame.loc[[0], ["page", "doc"]].assign(doc="0" + frame["doc"][0])
    log = read_log(tmp_path / "shown.csv", clicks=pd.concat([clicks, unshown]))
    assert log.to_pandas().astype({"doc": str}).to_dict("list") == frame.to_dict("list")
    assert log.report == {
        "clicks on nothing shown, dropped": 1,
        "repeated impressions, counted once": 4,
    }

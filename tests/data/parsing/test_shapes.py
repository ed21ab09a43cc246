import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bayesclick.data.log import ClickLog
from bayesclick.data.readers import source
from bayesclick.data.readers.source import chunks, read_log, scan_log
from bayesclick.errors import DataError

TABLE = pd.DataFrame(
    {
        "session": [1, 1, 1, 1],
        "query": ["tea", "tea", "jam", "jam"],
        "doc": list("abcd"),
        "rank": [1, 2, 1, 2],
        "click": [0, 1, 1, 0],
    }
)
PAGES = TABLE.drop(columns="session").assign(page=[1, 1, 2, 2])


@pytest.fixture(params=["frame", "csv", "parquet", "streamed"])
def read(request, tmp_path):
    def reading(frame, **options):
        if request.param == "frame":
            return ClickLog(frame, **options)
        if request.param == "csv" and not isinstance(frame.iloc[0, -1], list):
            frame.to_csv(tmp_path / "log.csv", index=False)
        else:
            frame.to_parquet(tmp_path / "log.parquet")
        if request.param == "streamed":
            return ClickLog.concat(list(chunks(tmp_path, 2, features=[], **options)))
        return read_log(tmp_path, **options)

    return reading


def test_a_page_key_of_several_columns(read):
    log = read(TABLE, page=["query", "session"])
    assert log.page_ids.to_pylist() == ["tea|1", "jam|1"]
    assert log.options == {"page": ["query", "session"]}
    tricky = TABLE.assign(query=["a|b", "a|b", "a", "a"], session=["c", "c", "b|c", "b|c"])
    assert len(read(tricky, page=["query", "session"])) == 2
    with pytest.raises(DataError, match=r"no column 'visit'.*page="):
        read(TABLE, page=["query", "visit"])


def test_lone_impressions(read):
    log = read(TABLE, page=None)
    assert (len(log), log.lone_results, log.has_page_ids) == (4, True, False)
    assert log.rank.tolist() == [1, 2, 1, 2]
    with pytest.raises(DataError, match="page=None"):
        read(TABLE)


def test_results_with_features_and_no_id(read):
    log = read(PAGES.rename(columns={"doc": "colour"}), doc=None)
    assert (len(log), log.doc.values.to_pylist()) == (2, [""])


@pytest.mark.parametrize("mask", [[[True] * 3, [True, False, False]], [[1.0] * 3, [1.0, 0, 0]]])
def test_padding_is_left_out_by_its_mask(read, mask):
    lists = {"query_doc_ids": [[5, 6, 7], [8, 0, 0]], "clicks": [[0, 1, 0], [1, -1, -1]]}
    log = read(
        pd.DataFrame(
            {"query_id": [1, 2], **lists, "positions": [[1, 2, 3], [1, 0, 0]], "mask": mask}
        )
    )
    assert log.to_pandas()[["doc", "rank"]].values.tolist() == [[5, 1], [6, 2], [7, 3], [8, 1]]


BAIDU = pd.DataFrame(
    {
        "query_id": ["q1", "q1"],
        "query_md5": ["9f", "9f"],
        "query": [[101, 7], [101, 7]],
        "n": [2, 1],
        "url_md5": [["a", "b"], ["b"]],
        "title": [[[1, 2], [3]], [[3]]],
        "click": [[0, 1], [0]],
        "position": [[1, 3], [2]],
    }
)


def test_baidu_ultr_as_it_is_loaded_and_as_it_is_on_disk(read, tmp_path_factory):
    expected = [["q1", "a", 1, 0], ["q1", "b", 3, 1], ["q1", "b", 2, 0]]
    parts = BAIDU.assign(query_no=[4, 5]).explode(["url_md5", "title", "click", "position"])
    path = tmp_path_factory.mktemp("parts") / "part-0_split-0.feather"
    parts.infer_objects().reset_index(drop=True).to_feather(path)
    embedded = BAIDU.assign(embedding=[np.ones((2, 4)), np.ones((1, 4))])
    for log in (read(BAIDU), read_log(path), read_log(path, features=[]), ClickLog(embedded)):
        assert len(log) == 2
        assert log.to_pandas()[["query", "doc", "rank", "click"]].values.tolist() == expected
    tokens = ClickLog(BAIDU.drop(columns=["query_id", "query_md5"]))
    assert tokens.query.values.to_pylist() == ["101 7"]


class AnyLibrary:
    """A table as Polars hands it over: with views for text, in batches that cut its pages."""

    def __arrow_c_stream__(self, requested_schema=None):
        table = pa.table(PAGES).replace_schema_metadata()
        views = table["doc"].cast(pa.string_view()), table["query"].cast(pa.string_view())
        table = table.set_column(1, "doc", views[0]).set_column(
            0, "query", views[1].dictionary_encode()
        )
        return table.to_reader(max_chunksize=1).__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("spooled", [False, True])
@pytest.mark.parametrize(
    "table", [AnyLibrary, lambda: pa.table(PAGES).to_reader(1), lambda: duckdb.from_df(PAGES)]
)
def test_any_table_that_arrow_can_stream(table, spooled, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 1 if spooled else 100)
    scan = scan_log(table())
    for log in (ClickLog(table()), read_log(table()), *chunks(table()), scan.read(), *scan):
        pd.testing.assert_frame_equal(log.to_pandas(), ClickLog(PAGES).to_pandas())


def test_an_arrow_stream_on_disk(tmp_path):
    with pa.ipc.new_stream(tmp_path / "data.arrow", pa.table(PAGES).schema) as writer:
        writer.write_table(pa.table(PAGES), max_chunksize=3)
    pd.testing.assert_frame_equal(read_log(tmp_path).to_pandas(), ClickLog(PAGES).to_pandas())


@pytest.mark.parametrize("path", ["", "day=1", "**/*.parquet"])
def test_a_delta_lake_table_is_refused_by_name(tmp_path, path):
    for folder in ("_delta_log", "day=1"):
        (tmp_path / folder).mkdir()
    PAGES.to_parquet(tmp_path / "day=1/part-0.parquet")
    with pytest.raises(DataError, match="Delta Lake"):
        scan_log(tmp_path / path)

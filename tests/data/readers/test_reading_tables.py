import bz2
import gzip
import json
import lzma

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesclick.data.readers import paths
from bayesclick.data.readers.source import read_log, scan_log
from bayesclick.data.readers.tables import jsonl
from bayesclick.errors import DataError

CLEAN = (
    "page,query,doc,rank,price,click\n"
    "1234567890123456789,NA,007,1,1.5,0\n"
    "1234567890123456789,NA,7,2,20.25,1\n"
    "1234567890123456788,thé vert,null,1,3.0,1\n"
)
EXPECTED = pd.DataFrame(
    {
        "page": [1234567890123456789] * 2 + [1234567890123456788],
        "query": ["NA", "NA", "thé vert"],
        "doc": ["007", "7", "null"],
        "rank": [1, 2, 1],
        "click": [0, 1, 1],
        "price": [1.5, 20.25, 3.0],
    }
)
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def read(folder, content, name="log.csv", **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(path, **options)


VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", ", "),
    "mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": 'Clicks, by "page\nsep=,\n\n' + CLEAN,
    "padded title": "Clicks,,,,,\n" + CLEAN,
    "empty rows": HEADER + "\n" + ROWS[0] + ",,,,,\n  \n,,\n" + "".join(ROWS[1:]) + "\n\n",
    "upper case": CLEAN.replace("page,query,doc,rank", "PAGE, Query ,Doc,RANK"),
    "words": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",yes\n"),
    "floats": CLEAN.replace(",1\n", ",1.0\n").replace(",2,", ",2.0,"),
    "quoted": "".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.splitlines()),
    "no final break": CLEAN.rstrip(),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "joined files": HEADER + ROWS[0] + "\ufeff" + HEADER + "".join(ROWS[1:]),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_table_as_people_save_it(tmp_path, text):
    pd.testing.assert_frame_equal(read(tmp_path, text).to_pandas(), EXPECTED)


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_whole_and_cut(tmp_path, suffix, pack):
    packed = pack(CLEAN.encode())
    pd.testing.assert_frame_equal(read(tmp_path, packed, f"a.csv.{suffix}").to_pandas(), EXPECTED)
    with pytest.raises(DataError, match="cut short"):
        read(tmp_path, packed[:-5], f"a.csv.{suffix}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_other_encodings_must_be_named(tmp_path, encoding):
    with pytest.raises(DataError, match="encoding="):
        read(tmp_path, CLEAN.encode(encoding))
    log = read(tmp_path, CLEAN.encode(encoding), encoding=encoding)
    pd.testing.assert_frame_equal(log.to_pandas(), EXPECTED)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_utf16_is_known_by_its_byte_order_mark(tmp_path, encoding, name, pack):
    log = read(tmp_path, pack(("\ufeff" + CLEAN).encode(encoding)), name)
    pd.testing.assert_frame_equal(log.to_pandas(), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "empty"),
        ("".join(ROWS), "no header"),
        (CLEAN.replace("doc", "sku"), "no column 'doc'.*'sku'"),
        (CLEAN.replace("price", "doc"), "Several columns"),
        (CLEAN[:-8], "row 4: there are 4 cells.*cut short"),
        (CLEAN[:-2], "row 4.*'click' is empty"),
        (
            "Title\n\n" + CLEAN.replace("1.5,0\n", "1.5,0\n \n\n").replace("25,1", "25,x"),
            "row 7.*'x'",
        ),
        (CLEAN.replace("7,2", "7,1"), "row 3.*two results at rank 1"),
        (CLEAN.replace("NA,7", "b,7"), "row 3.*two queries"),
        (CLEAN.replace("NA", '"NA'), "line 2: a quote"),
        (CLEAN.replace("null", '"null'), "line 4: a quote"),
        (CLEAN.replace("1234567890123456788", "1.23457E+18"), "row 4.*rounded"),
    ],
)
def test_bad_files_are_refused_by_name_and_row(tmp_path, text, message):
    with pytest.raises(DataError, match=rf"log\.csv.*{message}"):
        read(tmp_path, text)


def test_quotes_in_a_file_without_quoting_stay_text(tmp_path):
    text = 'page\tquery\tdoc\n1\t"red\ta\n1\t"red\tb\n2\t"a b" c\t27" tv\n'
    frame = read(tmp_path, text, "log.tsv").to_pandas()
    assert frame["query"].tolist() == ['"red', '"red', '"a b" c']


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["1.234", "2.500"], [1.234, 2.5]),
        (";", ["1,234", "2,500"], [1.234, 2.5]),
        (";", ["1.234,5", "2.500"], [1234.5, 2500.0]),
        (",", ['"1,234.5"', "1e3"], [1234.5, 1000.0]),
        (",", ["0.5", "NA"], [0.5, None]),
        (",", ["3", ""], [3, None]),
        (",", ["01", "1"], ["01", "1"]),
        (",", ["NA", "EU"], ["NA", "EU"]),
        (",", ["TRUE", "false"], [True, False]),
        (";", ["1.234", "2.500"], None),
        (",", ['"1,234"', "12"], None),
    ],
)
def test_features_are_typed_or_found_ambiguous(tmp_path, separator, cells, expected):
    rows = [["page", "doc", "x"], ["1", "a", cells[0]], ["1", "b", cells[1]]]
    text = "".join(separator.join(row) + "\n" for row in rows)
    if expected is None:
        with pytest.raises(DataError, match=r"row 2.*decimal="):
            read(tmp_path, text)
        assert read(tmp_path, text, decimal=".").features["x"][0] in (1.234, 1234)
    else:
        found = pa.array(read(tmp_path, text).features["x"], from_pandas=True).to_pylist()
        assert repr(found) == repr(expected)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    docs=st.lists(st.text('ab07,;"\n é', min_size=1, max_size=6), min_size=1, max_size=12),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_every_format(tmp_path_factory, docs, separator):
    folder = tmp_path_factory.mktemp("round")
    frame = pd.DataFrame({"page": range(len(docs)), "doc": docs, "click": 1})
    frame.to_csv(folder / "log.csv", sep=separator, index=False)
    frame.to_json(folder / "log.jsonl", orient="records", lines=True)
    frame.to_json(folder / "log.json", orient="records", indent=2)
    frame.to_parquet(folder / "log.parquet")
    frame.to_feather(folder / "log.feather")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "BLOCK_BYTES", 64)
        for path in folder.iterdir():
            assert list(map(str, read_log(path).to_pandas()["doc"])) == docs


def test_a_cut_parquet_file(tmp_path):
    with pytest.raises(DataError, match=r"log\.parquet is cut short"):
        read(tmp_path, EXPECTED.to_parquet()[:-20], "log.parquet")


def test_wrong_arguments_fail_before_any_reading(tmp_path):
    with pytest.raises(DataError, match="no log file"):
        scan_log(tmp_path / "absent.csv")
    (tmp_path / "log[1].csv").write_text(CLEAN, "utf-8")
    with pytest.raises(DataError, match=r"no format 'xml'.*'ubi'"):
        scan_log(tmp_path, "xml")
    with pytest.raises(DataError, match=r"'document' does not apply.*'doc'"):
        scan_log(tmp_path, document="sku")
    assert list(read_log(tmp_path / "log[1].csv", features=[]).features) == []


def test_files_of_different_formats_and_partitions_are_one_log(tmp_path):
    for day in ("day=2", "day=10"):
        (tmp_path / day).mkdir()
    (tmp_path / "day=2/a.csv").write_text("Page,Doc,Size\n1,007,2\n1,7,3\n")
    pd.DataFrame({"page": [2], "doc": [7], "size": [1.5]}).to_parquet(tmp_path / "day=10/a.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README.md").write_text("Our clicks")
    log = read_log(tmp_path)
    assert log.doc.values.to_pylist() == ["007", "7"]
    assert log.features.to_dict("list") == {"Size": [2.0, 3.0, 1.5], "day": [2, 2, 10]}
    (tmp_path / "more.csv").write_text("page,doc,click\n3,a,1\n")
    with pytest.raises(DataError, match=r"more\.csv.*'click' is in some"):
        read_log(tmp_path)


def test_json_lines_with_big_ids_and_nested_results(tmp_path):
    records = [
        {"query": 10**22, "user": {"os": "x"}, "results": [{"doc": 7, "click": True}]},
        {"query": 10**22 + 1, "results": [{"doc": "7", "click": 0}, {"doc": "007", "click": 2}]},
    ]
    log = read(tmp_path, "\n".join(map(json.dumps, records)), "log.jsonl")
    assert log.query.decode().to_pylist() == [str(10**22), str(10**22 + 1)]
    assert log.doc.decode().to_pylist() == ["7", "7", "007"]
    assert log.click.tolist() == [True, False, True]
    assert log.features["user.os"][0] == "x"
    with pytest.raises(DataError, match=r"log\.jsonl, line 2.*cut short"):
        read(tmp_path, "\n".join(map(json.dumps, records))[:-3], "log.jsonl")


def test_parts_with_a_list_a_page(tmp_path):
    part = {
        "query_doc_ids": [[4, 5], [6]],
        "clicks": [[0, 1], [0]],
        "vectors": [[[1.0]] * 2, [[1.0]]],
    }
    for name in ("a", "b"):
        pq.write_table(pa.table(part), tmp_path / f"{name}.parquet")
    frame = read_log(tmp_path).to_pandas()
    assert frame["page"].tolist() == [0, 0, 1, 2, 2, 3]
    assert frame["rank"].tolist() == [1, 2, 1] * 2
    assert pd.concat(log.to_pandas() for log in scan_log(tmp_path).chunks(3)).values.tolist() == (
        frame.values.tolist()
    )


def test_clickmodels(tmp_path):
    text = (
        'x\t"new" york\t1\t0.5\t["a", "b"]\t[false, true]\t[0, 2, 1]\t\n'
        'x\tcats\t2\t0\t["c"]\t[false]\t[0]\n'
        'x\tcats\t3\t0\t{"0": "c", "10": "e", "2": "d"}\t{}\t{"2": 1, "pager": 1}\n'
    )
    log = read(tmp_path, text, format="clickmodels")
    assert log.to_pandas().iloc[:, :5].values.tolist() == [
        [0, '"new" york', "a", 1, 0],
        [0, '"new" york', "b", 2, 1],
        [1, "cats", "c", 1, 0],
        [2, "cats", "c", 1, 0],
        [2, "cats", "d", 3, 1],
        [2, "cats", "e", 11, 0],
    ]
    assert log.report["pages with more click entries than documents, trimmed"] == 1
    by_region = read(tmp_path, text, format="clickmodels", region=True)
    assert by_region.query.decode().to_pylist()[1:] == ["cats_2", "cats_3"]
    with pytest.raises(DataError, match="line 3"):
        read(tmp_path, text[:-4], format="clickmodels")


@pytest.mark.parametrize("features", [[], ["price"]])
def test_a_missing_column_is_answered_with_every_column_of_the_file(tmp_path, features):
    with pytest.raises(DataError, match=r"no column 'page'.*'search'"):
        read(tmp_path, CLEAN.replace("page", "search"), features=features)
    with pytest.raises(DataError, match=r"names 'cost'.*'price'"):
        read(tmp_path, CLEAN, features=[*features, "cost"])


@pytest.mark.parametrize("source", ["csv", "parquet", "frame"])
@pytest.mark.parametrize(
    ("cells", "strays"),
    [
        (["11", "12 kg", "13", "14", None, "15 kg", "11"], 2),
        (["1,5", "12 kg", "NA", "2,25", "3,5"], 1),
        (["red", "12 kg", "blue", "13"], 0),
        (["007", "12", "13", "14"], 0),
    ],
)
def test_cells_that_turn_numbers_into_categories_are_counted(tmp_path, source, cells, strays):
    frame = pd.DataFrame({"page": range(len(cells)), "weight": cells, "doc": 1, "click": 0})
    log = frame
    if source != "frame":
        log = tmp_path / f"log.{source}"
        getattr(frame, f"to_{source}")(log, index=False)
    reason = "cells such as '12 kg' among numbers, so read as categories: weight"
    assert read_log(log).report == ({reason: strays} if strays else {})
    assert read_log(log, categorical="weight").report == {}


def test_json_lines_with_columns_left_out_are_not_typed_twice(tmp_path, monkeypatch):
    records = [{"page": i, "doc": i % 7, "click": i % 2, "price": i / 2} for i in range(50)]
    monkeypatch.setattr(jsonl, "_SAMPLE_RECORDS", 10)
    sizes, parsed = [], jsonl._parsed
    monkeypatch.setattr(jsonl, "_parsed", lambda *x: sizes.append(len(x[1])) or parsed(*x))
    log = read(tmp_path, "\n".join(map(json.dumps, records)), "log.jsonl", features=[])
    assert log.click.sum() == 25 and log.features.empty and max(sizes) == 10
    records[-1]["satisfied"] = 1  # a wanted key that the first records lack is still found
    log = read(tmp_path, "\n".join(map(json.dumps, records)), "log.jsonl", features=[])
    assert log.satisfied.sum() == 1


def test_quoted_fractions_in_json_are_reported(tmp_path):
    text = "\n".join(json.dumps({"page": 1, "doc": x, "price": f"{x}.5", "zip": x}) for x in "12")
    reason = "numbers written as text, so read as categories (see numeric=): price"
    assert read(tmp_path, text, "log.jsonl").report == {reason: 2}
    log = read(tmp_path, text, "log.jsonl", numeric="price")
    assert log.features["price"].tolist() == [1.5, 2.5] and not log.report

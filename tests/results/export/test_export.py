import csv
import gzip
import json
import re
import warnings

import ir_measures
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesclick as bc
from bayesclick.results.export import FORMATS, format_of, write_judgments
from bayesclick.results.export.judgments import graded
from bayesclick.results.export.tables import write_table

MACHINE_FORMATS = [name for name in FORMATS if name != "csv"]
NEEDED = {"elasticsearch": {"index": "shop"}}


def believing(queries, docs):
    table = pd.DataFrame([(q, d) for q in queries for d in docs], columns=["query", "doc"])
    return table.assign(mean=np.linspace(0.9, 0.1, len(table)), impressions=20, clicks=1)


def export(relevance, path, format=None, per_query=False, **options):
    table = graded(relevance, per_query=per_query)
    return write_judgments(table, path, format_of(path, format), **options)


def read_back(path, format):
    """(query, doc, grade) as each format's own consumer would parse it."""
    if format == "parquet":
        table = pd.read_parquet(path)[["query", "doc", "grade"]]
        return [(str(q), str(d), grade) for q, d, grade in table.itertuples(index=False)]
    text = path.read_bytes().decode()
    if format in ("quepid", "csv"):
        with path.open(newline="", encoding="utf-8") as file:
            return [(row[0], row[1], int(row[2])) for row in list(csv.reader(file))[1:]]
    if format == "ranklib":
        found = [re.fullmatch(r"(\d+) qid:\d+ # (\S+) (.*)", x) for x in text.splitlines()]
        return [(line[3], line[2], int(line[1])) for line in found]
    if format == "trec":
        topics = json.loads(path.with_name(path.name + ".queries.json").read_bytes())
        return [(topics[t], d, int(g)) for t, _, d, g in map(str.split, text.splitlines())]
    body = json.loads(text)
    if format == "opensearch":
        entries = body["judgmentRatings"]
        return [(e["query"], r["docId"], int(r["rating"])) for e in entries for r in e["ratings"]]
    return [
        (e["request"]["query"]["multi_match"]["query"], r["_id"], r["rating"])
        for e in body["requests"]
        for r in e["ratings"]
    ]


@pytest.fixture(scope="module")
def post():
    return bc.PBM().fit(bc.example_log(1500))


@pytest.mark.filterwarnings("ignore:Ratings count only")
@pytest.mark.parametrize("format", [name for name in FORMATS if name not in ("trec", "ranklib")])
def test_a_path_and_a_format_are_enough(post, tmp_path, format):
    written, table = post.export(tmp_path / "out", format=format), post.judgments()
    expected = list(table[["query", "doc", "grade"]].itertuples(index=False, name=None))
    assert read_back(tmp_path / "out", format) == expected
    assert (written.pairs, written.queries) == (len(table), table["query"].nunique())
    assert written.pairs + sum(written.report.values()) == len(post.relevance())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("docs", [["007", "7", "NA", "9223372036854775809"], [7, 2**62]])
def test_ids_come_back_exactly(tmp_path, format, docs):
    queries = ["red dress", "a, b", '27" tv', "naïve 靴", "NA", "{{query}}", "a\\b"]
    export(believing(queries, docs), tmp_path / "out", format, **NEEDED.get(format, {}))
    pairs = [row[:2] for row in read_back(tmp_path / "out", format)]
    assert pairs == [(query, str(doc)) for query in queries for doc in docs]


ids = st.lists(
    st.text(' \t\n\r\0\x1c\x85\xa0\u2028"\\,#*=é𝄞a', min_size=1, max_size=3),
    min_size=1,
    max_size=3,
    unique=True,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(ids, ids, st.sampled_from(MACHINE_FORMATS), st.booleans())
def test_any_id_is_carried_refused_or_counted(tmp_path_factory, queries, docs, format, skip):
    path = tmp_path_factory.mktemp("any") / "out"
    try:
        with warnings.catch_warnings(action="ignore"):
            written = export(believing(queries, docs), path, format, skip_unfit=skip)
    except bc.DataError:
        assert not list(path.parent.iterdir())
        return
    pairs, every = [row[:2] for row in read_back(path, format)], len(queries) * len(docs)
    assert set(pairs) <= {(query, doc) for query in queries for doc in docs}
    assert len(set(pairs)) == written.pairs == every - sum(written.report.values())
    assert skip or written.pairs == every


@pytest.mark.parametrize(
    ("format", "queries", "doc", "reason"),
    [
        ("trec", ["q"], "a b", "has a space"),
        ("ranklib", ["q"], "a\tb", "has a space"),
        ("ranklib", ["ok", "a\nb"], "d", "line break"),
        ("quepid", ["ok", "x" * 2049], "d", "longer than 2,048"),
        ("quepid", ["tv", "tv "], "d", "outer spaces"),
        ("quepid", ["q"], " d", "starts or ends"),
        ("quepid", ["чай"], "чай-1", "outside Latin-1"),
        ("opensearch", ["q"], "", "is empty"),
    ],
)
def test_unfit_ids_are_refused_unless_skipped(tmp_path, format, queries, doc, reason):
    post, path = believing(queries, ["fine", doc]), tmp_path / "out"
    path.write_text("earlier")
    with pytest.raises(bc.DataError, match=f"{reason}.*skip_unfit"):
        export(post, path, format)
    assert path.read_text() == "earlier"
    written = export(post, path, format, skip_unfit=True)
    assert written.pairs == len(read_back(path, format)) == len(queries)


def test_quepid_has_a_bare_header_and_warns_of_lines_that_its_form_rejects(tmp_path):
    post = believing(['27" tv, black', "a, b"], ["d"])
    with pytest.warns(UserWarning, match="rejects 1 of"):
        export(post, tmp_path / "out", "quepid")
    export(post, tmp_path / "out", "quepid", skip_unfit=True, decimals=True)
    assert (tmp_path / "out").read_bytes() == b'query,docid,rating\n"a, b",d,0.1\n'


def test_the_empty_query(tmp_path):
    path, mixed = tmp_path / "out", believing(["", "tv"], ["d"])
    export(believing([""], ["d"]), path, "quepid")
    assert read_back(path, "quepid") == [("all", "d", 0)]
    with pytest.warns(UserWarning, match="1 pairs have no query text"):
        export(mixed, path, "quepid")
    assert read_back(path, "quepid") == [("tv", "d", 0)]
    export(mixed, path, "quepid", blank_query="*:*")
    assert read_back(path, "quepid") == [("*:*", "d", 3), ("tv", "d", 0)]
    with pytest.raises(bc.DataError, match="no other query"):
        export(mixed, path, "quepid", blank_query="tv")


def test_ranklib_header(tmp_path):
    export(believing(["red dress", "tv"], ["d"]), tmp_path / "out", "ranklib", header=True)
    assert (tmp_path / "out").read_text() == (
        "# qid:1: red dress*1\n# qid:2: tv*1\n\n3 qid:1 # d red dress\n0 qid:2 # d tv\n"
    )


@pytest.mark.parametrize(
    ("queries", "topics"), [([17, 5], ["17", "5"]), (["a b", "1"], ["1", "2"])]
)
def test_ir_measures_reads_the_qrels(tmp_path, queries, topics):
    export(believing(queries, list("abcde")), tmp_path / "out.qrels", per_query=True)
    qrels = list(ir_measures.read_trec_qrels(str(tmp_path / "out.qrels")))
    assert [qrel.query_id for qrel in qrels[::5]] == topics

    def ndcg(order):
        run = {topic: {doc: -float(i) for i, doc in enumerate(order)} for topic in topics}
        return ir_measures.calc_aggregate([ir_measures.nDCG], qrels, run)[ir_measures.nDCG]

    assert ndcg("abcde") == pytest.approx(1)
    assert ndcg("edcba") < 0.7


def test_elasticsearch_body(tmp_path):
    post, path = believing(['say "hi"'], [7]), tmp_path / "Shop.json"
    request = {"query": {"match": {"title": "{{query}}"}}, "stats": ["for {{query}}"]}
    export(post, path, "elasticsearch", index="products", request=request)
    assert json.loads(path.read_text()) == {
        "metric": {"dcg": {"k": 10, "normalize": True}},
        "requests": [
            {
                "id": 'say "hi"',
                "request": {"query": {"match": {"title": 'say "hi"'}}, "stats": ['for say "hi"']},
                "ratings": [{"_index": "products", "_id": "7", "rating": 0}],
            }
        ],
    }
    with pytest.warns(UserWarning, match="'shop'.*index="):
        export(post, path, "elasticsearch", fields="title^2")
    assert '"fields": ["title^2"]' in path.read_text()


def test_opensearch_body_has_only_strings_and_a_short_name(tmp_path):
    path = tmp_path / f"{'n' * 60}.json"
    export(believing([5], [7]), path, "opensearch", decimals=True)
    body = json.loads(path.read_text())
    assert (body["name"], body["type"]) == ("n" * 50, "IMPORT_JUDGMENT")
    assert body["judgmentRatings"] == [{"query": "5", "ratings": [{"docId": "7", "rating": "0.9"}]}]


def test_quepid_takes_the_ids_that_its_database_does(tmp_path):
    assert export(believing(["q"], ["café-€5", "œuf"]), tmp_path / "out", "quepid").pairs == 2


@pytest.mark.parametrize(
    ("queries", "docs", "kept"), [(1000, 10, (909, 9090)), (1, 12_000, (1, 9999))]
)
def test_the_workbench_gets_the_most_shown_that_fit(tmp_path, queries, docs, kept):
    table = believing(range(queries), range(docs))
    table["impressions"] += table.index
    with pytest.warns(UserWarning, match="10,000"):
        written = export(table, tmp_path / "out", "opensearch")
    assert (written.queries, written.pairs) == kept
    assert written.pairs + sum(written.report.values()) == len(table)
    last = table[["query", "doc"]].astype(str).tail(kept[1]).itertuples(index=False, name=None)
    assert [row[:2] for row in read_back(tmp_path / "out", "opensearch")] == list(last)


def test_csv_text_stays_text_in_a_spreadsheet(tmp_path):
    queries = ["=1+1", "+44", "@a", "-a", " =b", "\tc", "'=1+1", "-5", "it's", "a=b"]
    written = export(believing(queries, ["d"]), tmp_path / "out.csv")
    expected = [f"'{query}" for query in queries[:7]] + queries[7:]
    assert [row[0] for row in read_back(tmp_path / "out.csv", "csv")] == expected
    assert list(written.report.values()) == [7]


def test_compression_follows_the_name(tmp_path):
    export(believing(["q"], ["d"]), tmp_path / "out.csv.gz", "quepid")
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()).endswith(b"q,d,0\n")


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch, format):
    def full(_):
        raise OSError("No space left on device")

    (tmp_path / "out").write_text("earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        export(believing(["q"], ["d"]), tmp_path / "out", format, **NEEDED.get(format, {}))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("name", "format", "options", "message"),
    [
        ("out.json", None, {}, "implies no format"),
        ("out", "excel", {}, "no format 'excel'"),
        ("out", "trec", {"index": "x"}, "does not apply to trec"),
        ("out", "opensearch", {"name": "<b>"}, "name="),
        ("out", "elasticsearch", {"request": {"query": {}}}, "in place of the text"),
        ("out", "elasticsearch", {"request": {"query": "{{query}}", "aggs": {"a": 1}}}, "'aggs'"),
        ("out", "elasticsearch", {"index": "products-*"}, "one real index"),
        ("out", "elasticsearch", {"index": "Products"}, "one real index"),
        ("out.csv.xz", "csv", {}, "To compress"),
        ("nowhere/out", "csv", {}, "does not exist"),
    ],
)
def test_bad_arguments(tmp_path, name, format, options, message):
    with pytest.raises(bc.DataError, match=message):
        export(believing(["q"], ["d"]), tmp_path / name, format, **options)


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.tsv"])
def test_parts_whose_ids_change_type_make_one_table(tmp_path, name):
    parts = [pd.DataFrame({"page": 1, "doc": [doc]}) for doc in (7, 8, "007")]
    write_table(parts, tmp_path / name)
    assert bc.read_log(tmp_path / name).to_pandas()["doc"].tolist() == ["7", "8", "007"]

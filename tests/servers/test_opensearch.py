"""Our exports load into a real OpenSearch, and its export of UBI records reads as a log."""

import json

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.results.export import engines

ODD_QUERIES = {"kettle": 'чайник "2 л"', "tent": "{{query}} \\ {{#toJson}}", "drill": "=1+1\ttab"}


@pytest.fixture(scope="module")
def post():
    log = bc.example_log(8000).to_pandas().astype({"query": str})
    return bc.PBM().fit(log.assign(query=log["query"].replace(ODD_QUERIES)), progress=False)


@pytest.fixture(scope="module")
def products(opensearch, post):
    docs = post.relevance()["doc"].unique()
    opensearch.index("products", {doc: {"title": doc.replace("-", " ")} for doc in docs})
    return "products"


def test_rank_eval_scores_each_query_as_we_would(opensearch, post, products, tmp_path):
    post.export(tmp_path / "eval.json", "elasticsearch", index=products, fields="title")
    body = (tmp_path / "eval.json").read_bytes()
    answer = opensearch.ask("POST", f"/{products}/_rank_eval", body)
    grades = post.judgments().set_index(["query", "doc"])["grade"]
    assert not answer["failures"]
    assert set(answer["details"]) == set(grades.index.unique("query")) >= {*ODD_QUERIES.values()}
    assert answer["metric_score"] > 0.1
    for query, detail in answer["details"].items():
        found = [grades.get((query, hit["hit"]["_id"]), 0) for hit in detail["hits"]]
        gain = (2.0 ** np.array(found) - 1) @ (1 / np.log2(np.arange(len(found)) + 2))
        assert detail["metric_details"]["dcg"]["dcg"] == pytest.approx(gain) if found else not gain


@pytest.mark.parametrize(
    "part",
    [
        {"aggs": {"n": {"value_count": {"field": "title.keyword"}}}},
        {"aggregations": {"n": {"value_count": {"field": "title.keyword"}}}},
        {"highlight": {"fields": {"title": {}}}},
        {"suggest": {"s": {"text": "tent", "term": {"field": "title"}}}},
        {"explain": True},
        {"profile": True},
        {"explain": False, "size": 5, "_source": False},
    ],
    ids=lambda part: next(iter(part)),
)
def test_we_refuse_just_the_requests_that_the_server_does(
    opensearch, post, products, tmp_path, part
):
    request = {"query": {"match": {"title": "{{query}}"}}} | part
    rated = [{"id": "q", "request": request, "ratings": []}]
    body = {"requests": rated, "metric": {"dcg": {}}}
    status, _ = opensearch.send("POST", f"/{products}/_rank_eval", body)
    try:
        post.export(tmp_path / "eval.json", "elasticsearch", index=products, request=request)
        assert status == 200
    except bc.DataError as error:
        assert status == 400 and next(iter(part)) in str(error)


def test_a_workbench_list_fits_in_one_document_of_nested_objects(opensearch, tmp_path):
    """The plugin is not on conda-forge, so this stores the lists in the shape that it does."""
    ratings = {"type": "nested", "properties": {"rating": {"type": "float"}}}
    nested = {"judgmentRatings": {"type": "nested", "properties": {"ratings": ratings}}}
    opensearch.ask("PUT", "/judgments", {"mappings": {"properties": nested}})
    rng, rows = np.random.default_rng(0), np.arange(36_000)
    log = pd.DataFrame({"page": rows // 9, "query": rows // 9 % 1200, "doc": rows % 9})
    post = bc.PBM().fit(log.assign(click=rng.random(len(log)) < 0.3), progress=False)
    with pytest.warns(UserWarning, match="10,000"):
        written = post.export(tmp_path / "list.json", "opensearch", min_impressions=1)
    body = json.loads((tmp_path / "list.json").read_text())
    assert written.queries + written.pairs == engines.WORKBENCH_LIMIT
    opensearch.ask("PUT", "/judgments/_doc/full", body)
    body["judgmentRatings"][0]["ratings"].append({"docId": "one too many", "rating": "1"})
    assert opensearch.send("PUT", "/judgments/_doc/over", body)[0] == 400


def test_an_export_of_ubi_records_reads_as_the_log_that_made_them(opensearch, tmp_path):
    log = bc.example_log(200).to_pandas().astype({"query": str, "doc": str})
    time = {"timestamp": "2025-01-01T09:00:00.000Z"}
    queries = {
        f"q{page}": time
        | {"query_id": f"search-{page}", "user_query": rows["query"].iloc[0]}
        | {"query_response_hit_ids": rows["doc"].tolist()}
        for page, rows in log.groupby("page")
    }
    clicks = {
        f"e{row.Index}": time
        | {"action_name": "click", "query_id": f"search-{row.page}"}
        | {
            "event_attributes": {
                "object": {"object_id": row.doc},
                "position": {"ordinal": row.rank},
            }
        }
        for row in log.query("click == 1").itertuples()
    }
    for name, documents in (("ubi_queries", queries), ("ubi_events", clicks)):
        opensearch.index(name, documents)
        status, answer = opensearch.send("GET", f"/{name}/_search?size=10000")
        assert status == 200
        (tmp_path / f"{name}.json").write_bytes(answer)

    def results(table):
        return sorted(table[["page", "query", "doc", "rank", "click"]].itertuples(index=False))

    expected = log.assign(page="search-" + log["page"].astype(str))
    assert results(bc.read_log(tmp_path).to_pandas()) == results(expected)

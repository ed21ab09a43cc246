"""LETOR files, and the pages of a logging ranker."""

import gzip

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import bayesclick as bc

LETOR = """# a header
2 qid:10 1:0.5 3:NULL #docid = GX-a inc = 1 prob = 0.1
0 qid:10 1:1.5 2:-1e-2 #docid = GX-b inc = 1 prob = 0.2

1 qid:10 2:7 #docid = GX-c
4 qid:11 1:3 #docid = GX-a
"""


def users_of(path):
    return bc.Simulator.from_labels(bc.PBM(), path, examination=lambda rank, _: 1 / rank)


@pytest.fixture
def users(tmp_path):
    (tmp_path / "train.txt.gz").write_bytes(gzip.compress(LETOR.replace("\n", "\r\n").encode()))
    return users_of(tmp_path / "train.txt.gz")


def test_a_letor_file_gives_its_lines_in_order(users):
    pairs = users.pairs
    assert pairs["doc"].tolist() == ["GX-a", "GX-b", "GX-c", "GX-a"]
    assert pairs["grade"].tolist() == [2, 0, 1, 4]
    expected = [[0.5, 0, np.nan], [1.5, -0.01, 0], [0, 7, 0], [3, 0, 0]]
    np.testing.assert_allclose(pairs.filter(like="feature"), expected, rtol=1e-6)


def test_svmlight_without_queries_or_ids_and_a_bad_line(tmp_path):
    (tmp_path / "a.dat").write_text("1 1:2\n0 1:3\n")
    assert users_of(tmp_path / "a.dat").rankings("feature_1", 1)["doc"].tolist() == [1, 0]
    (tmp_path / "a.dat").write_text("1 qid:1 1:2\n0 qid:1 1:x\n")
    with pytest.raises(bc.DataError, match="line 2"):
        users_of(tmp_path / "a.dat")


def test_scores_may_be_a_column_an_array_or_a_table(users):
    table = users.pairs.assign(score=users.pairs["feature_1"])[["query", "doc", "score"]][::-1]
    for scores in ("feature_1", [0.5, 1.5, 0, 3], table):
        pages = users.rankings(scores, 40, length=2).groupby("page")["doc"].agg(tuple)
        assert len(pages) == 40 and {*pages} == {("GX-b", "GX-a"), ("GX-a",)}
    for scores in (table[1:], [1, 2]):
        with pytest.raises(bc.DataError, match="score"):
            users.rankings(scores, 1)


@pytest.mark.parametrize(
    ("options", "shares"),
    [({"temperature": 2}, softmax([0.25, 0.75, 0])), ({"shuffle": 0.6}, [0.2, 0.6, 0.2])],
)
def test_randomisation_leads_with_each_document_as_often_as_it_should(users, options, shares):
    tops = users.rankings("feature_1", 8000, **options).query("query == '10' and rank == 1")
    np.testing.assert_allclose(
        tops["doc"].value_counts(normalize=True).sort_index(), shares, atol=0.025
    )


def test_the_usual_experiment_recovers_the_propensities():
    query, doc = np.divmod(np.arange(100), 5)
    users = users_of(pd.DataFrame({"query": query, "doc": doc, "grade": (query + doc) % 5}))
    post = bc.PBM().fit(users.simulate(users.rankings(doc, 10_000, shuffle=0.3)), progress=False)
    np.testing.assert_allclose(post.propensities()["mean"], 1 / np.arange(1, 6), atol=0.04)

"""What bayesclick writes, it reads back unchanged."""

import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.data.readers.judgments import read_judgments, read_table
from bayesclick.results.export.tables import write_table

QUERIES = ["+tea", "'=1+1", "'tis", "-5", "@home, again", "NA", "007", "-a"]


def pages(repeats=1):
    frame = pd.DataFrame({"query": QUERIES * repeats}).rename_axis("page").reset_index()
    docs = {"=A1": 1, "007": 0, "1.10": frame["page"] % 3 == 0}
    shown = [
        frame.assign(doc=doc, rank=i + 1, click=x * 1) for i, (doc, x) in enumerate(docs.items())
    ]
    return pd.concat(shown, ignore_index=True)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_a_written_log(tmp_path, suffix):
    frame = pages().assign(note="@x")
    write_table([frame], tmp_path / f"log.{suffix}")
    assert bc.read_log(tmp_path).to_pandas().to_dict("list") == frame.to_dict("list")


@pytest.fixture(scope="module")
def post():
    return bc.PBM().fit(pages(30))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        *[("csv", "j.csv"), ("parquet", "j.parquet"), ("quepid", "j.csv"), ("ranklib", "j.txt")],
        *[("trec", "j.qrels"), ("elasticsearch", "j.json"), ("opensearch", "j.json")],
    ],
)
def test_a_judgment_list_as_labels(tmp_path, post, format, name):
    post.export(
        tmp_path / name, format=format, **{"index": "shop"} if format == "elasticsearch" else {}
    )
    read, judged = read_judgments(tmp_path / name), post.judgments()
    columns = ["query", "doc", "grade"]
    assert len(judged) > len(QUERIES)
    assert sorted(read[columns].astype({"grade": float}).values.tolist()) == sorted(
        judged[columns].values.tolist()
    )
    assert post.ndcg(tmp_path / name).loc["model", "ndcg"] == pytest.approx(1)


def test_quepids_own_columns_in_a_table_or_in_any_csv(tmp_path, post):
    labels = post.judgments()[["query", "doc", "grade"]]
    quepid = labels.set_axis(["Query", "DocID", "Rating"], axis=1).query('Query != "\'=1+1"')
    quepid.to_csv(tmp_path / "ratings.csv", sep=";", index=False)
    pd.testing.assert_frame_equal(post.ndcg(tmp_path / "ratings.csv"), post.ndcg(quepid))


def test_a_table_of_scores_may_have_pandas_unnamed_index(tmp_path):
    (tmp_path / "scores.csv").write_text(",query,doc,score\n0,1,3,0.5\n1,1,4,-1\n")
    assert read_table(tmp_path / "scores.csv")["score"].tolist() == [0.5, -1]

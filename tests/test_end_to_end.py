"""A short path through every dependency. CI also runs it at the lowest versions that we allow."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesclick as bc
from bayesclick.cli import main


@pytest.fixture(scope="module")
def log():
    return bc.example_log(600)


@pytest.mark.parametrize(
    ("suffix", "model"), [("csv.gz", ""), ("parquet", "--model dbn"), ("jsonl", "--model pbm")]
)
def test_a_daily_job_from_files_to_judgments(log, suffix, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = log.to_pandas().rename(columns={"doc": "sku"})
    table = table.assign(page="p" + table["page"].astype(str), user=table["page"] % 50)
    write = {
        "csv.gz": lambda day, path: day.to_csv(path, index=False),
        "parquet": lambda day, path: day.to_parquet(path),
        "jsonl": lambda day, path: day.to_json(path, orient="records", lines=True),
    }[suffix]
    write(table[:4000], f"mon.{suffix}")
    write(table[3000:], f"tue.{suffix}")
    for command in (
        f"inspect mon.{suffix} --doc sku",
        f"fit mon.{suffix} --doc sku {model} --passes 3",
        f"update mon.bayesclick tue.{suffix} --passes 3",
        f"predict tue.bayesclick tue.{suffix}",
        "export tue.bayesclick --format quepid",
    ):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert bc.load("tue.bayesclick").state.pages == 600
    assert set(pd.read_csv("tue.quepid.csv")["rating"]) == {0, 1, 2, 3}


def test_events_and_scattered_pages_are_read(log, tmp_path):
    search = {"query_id": "1", "user_query": "tea", "query_response_hit_ids": ["a", "b"]}
    click = {"query_id": "1", "action_name": "click", "timestamp": "2025-01-01T09:00:00Z"}
    click["event_attributes"] = {"object": {"object_id": "b"}, "position": {"ordinal": 2}}
    (tmp_path / "ubi.ndjson").write_text(f"{json.dumps(search)}\n{json.dumps(click)}\n")
    assert bc.read_log(tmp_path / "ubi.ndjson").click.tolist() == [False, True]
    log.to_pandas().sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    assert sum(map(len, bc.scan_log(tmp_path / "log.csv").chunks(2000))) == 600


@pytest.mark.parametrize(
    "model",
    [
        bc.PBM(),
        bc.UBM(),
        bc.GCM(user="device", doc="price"),
        bc.Unified(user="hour", doc="price", layout="device"),
        bc.CRF(features=["price"]),
        bc.MF(keyword="query", ad="doc"),
        bc.CTR("fm", fields=["category", "rank", "price"], epochs=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_each_kind_of_model_fits_saves_and_predicts(log, model, tmp_path):
    post = model.fit(log, progress=False, passes=5 if isinstance(model, bc.Unified) else None)
    post.save(tmp_path / "post")
    predicted = bc.load(tmp_path / "post").predict(log)
    np.testing.assert_allclose(predicted, post.predict(log), atol=1e-6)
    assert predicted[log.click].mean() > predicted[~log.click].mean()


def test_pyro_arviz_and_plots(log):
    few = log.take(slice(30))
    drawn = bc.PBM().fit(few, method="nuts", chains=1, draws=4, warmup=2, progress=False)
    assert drawn.relevance()["mean"].between(0, 1).all()
    post = bc.PBM().fit(few, progress=False)
    assert post.to_arviz(few, draws=20).posterior.sizes["draw"] > 0
    assert bc.plots.propensities(post).figure.axes

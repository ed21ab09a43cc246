import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayesclick as bc
from bayesclick.cli import applying, main
from bayesclick.cli.outputs import name_of
from bayesclick.data.readers.source import Scan
from bayesclick.results.export import FORMATS


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def facts(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def failure(*arguments, status=1):
    result = run(*arguments, status=status)
    assert not result.stdout
    assert result.stderr.startswith("Error: ")
    assert result.stderr.count("\n") == 1
    return result.stderr


@pytest.fixture(scope="module")
def frame():
    table = bc.example_log(600).to_pandas()
    return table.assign(doc=table["doc"].str.replace(" ", "-"))


@pytest.fixture(scope="module")
def log(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "clicks.csv.gz"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def saved(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "shop.bayesclick"
    bc.PBM().fit(log).save(path)
    return path


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(Scan, "__iter__", lambda scan: scan.chunks(1500))


def imported_by(*arguments):
    code = "import sys, bayesclick.cli as c; c.main(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return set(subprocess.run(command, capture_output=True, check=True, text=True).stdout.split())


def test_help_imports_nothing_heavy_and_inspect_needs_no_torch(log):
    assert not {"numpy", "pandas", "pyarrow", "torch"} & imported_by("fit", "--help")
    assert "torch" not in imported_by("inspect", log)


def test_demo_writes_nothing_unasked(monkeypatch):
    found = facts("demo")
    assert found["model"] == "Unified()"
    assert found["held_out"]["auc"] > 0.8
    assert not os.listdir()


def test_inspect_counts_the_same_in_chunks(frame, log, small_chunks):
    found, clicks = facts("inspect", log), frame.groupby("page")["click"].sum()
    pairs = frame.groupby(["query", "doc"])["rank"]
    assert (found["pages"], found["impressions"], found["clicks"]) == (600, 6000, clicks.sum())
    assert (found["queries"], found["documents"]) == tuple(frame[["query", "doc"]].nunique())
    assert (found["pairs"], found["pairs_that_moved"]) == (len(pairs), (pairs.nunique() > 1).sum())
    assert found["pages_without_click"] == (clicks == 0).sum()
    rates = [row["click_rate"] for row in found["by_rank"]]
    np.testing.assert_allclose(rates, frame.groupby("rank")["click"].mean())
    assert found["features"]["price"] == "numeric"
    assert found["fit_to_model"]


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("page,doc\n1,a\n", "Not fit to model:\n  It has no click column"),
        ("page,doc,click\n1,a,0\n", "Not fit to model:\n  It has no clicks"),
        ("page,doc,click\n1,a,1\n", "Not fit to model:\n  Every result is clicked"),
        ("page,doc,click\n1,a,1\n1,b,0\n", "cannot separate position"),
    ],
)
def test_inspect_says_what_is_wrong(text, verdict):
    Path("log.csv").write_text(text)
    assert verdict in run("inspect", "log.csv").stdout


def test_fit_writes_here_what_the_library_gives(log, saved):
    assert "PBM() on 600 pages" in run("fit", log, "--model", "PBM").stdout
    assert sorted(os.listdir()) == ["clicks.bayesclick", "clicks.relevance.csv"]
    assert os.listdir(log.parent) == [log.name]
    expected = bc.load(saved).relevance()
    pd.testing.assert_frame_equal(bc.load("clicks.bayesclick").relevance(), expected)
    pd.testing.assert_frame_equal(pd.read_csv("clicks.relevance.csv"), expected, check_dtype=False)


def test_fit_takes_columns_features_and_settings(frame):
    names = {"page": "Search ID", "doc": "sku", "rank": "position"}
    frame.head(1500).rename(columns=names).to_csv("log.txt", sep="\t", index=False)
    assert "'Search ID'" in failure("fit", "log.txt", "--doc", "sku")
    columns = ["--page", "Search ID", "--doc", "sku", "--separator", "\\t"]
    assert "Pass --rank 'position' to use it, or --rank '' to" in failure(
        "fit", "log.txt", *columns
    )
    found = facts(
        *("fit", "log.txt", *columns, "--rank", "", "-m", "gcm", "-o", "a", "--relevance", ""),
        *("--user-features", "device,hour", "--doc-features", "price", "--no-usual-rank"),
        *("--fix", "A=0.5", "--prior", "B=1,0.5", "--passes", 2, "--checkpoint", "midway"),
    )
    assert found["files"] == {"posterior": "a"}
    assert sorted(os.listdir()) == ["a", "log.txt", "midway"]
    assert bc.load("a").model == bc.GCM(
        user=["device", "hour"],
        doc=["price"],
        usual_rank=False,
        fixed={"A": 0.5},
        priors={"B": (1, 0.5)},
    )


def test_the_default_model_takes_features_and_a_layout(frame, log):
    settings = ("--layout", "device", "--user-features", "hour", "--doc-features", "price")
    lines = run("fit", log, *settings, "--passes", 2).stdout.splitlines()
    post = bc.load("clicks.bayesclick")
    assert repr(post.model) == repr(bc.Unified(user="hour", doc="price", layout="device"))
    for layout, table in post.propensities().groupby("layout"):
        assert f"Propensity by rank, {layout}: 1.00 {table['mean'].iloc[1]:.2f}" in "".join(lines)
    frame.assign(page=frame["page"] + 600).to_csv("next.csv", index=False)
    found = facts("update", "clicks.bayesclick", "next.csv", "--passes", 2)
    assert found["pages"] == 1200
    assert {row["layout"] for row in found["propensities"]} == set(frame["device"])


def test_a_day_with_no_clicks_needs_force(frame, saved):
    frame.assign(click=0, page=frame["page"] + 600).to_csv("dead.csv", index=False)
    assert "pass --force." in failure("update", saved, "dead.csv")
    assert "not fit to model" in failure("fit", "dead.csv", "--model", "pbm")
    assert not list(Path().glob("dead.[br]*"))
    assert facts("update", saved, "dead.csv", "--force")["pages"] == 1200


def test_update_leaves_its_posterior(log, frame, saved):
    before = saved.read_bytes()
    assert facts("update", saved, log)["report"] == {"repeated pages, left out": 600}
    frame.assign(page=frame["page"] + 600).to_csv(log := "clicks.csv", index=False)
    assert facts("update", saved, log, "--discount", 0.5)["pages"] == 1200
    expected = bc.load(saved).update(log, discount=0.5).relevance()
    pd.testing.assert_frame_equal(bc.load("clicks.bayesclick").relevance(), expected)
    assert saved.read_bytes() == before


def test_compare_fits_models_or_loads_them(log, saved):
    found = facts("compare", log, "-m", "cascade,pbm", "--holdout", 0.2)
    assert (found["pages"], [row["model"] for row in found["models"]]) == (120, ["pbm", "cascade"])
    lines = run("compare", log, saved, "--baseline").stdout.splitlines()
    assert "shop.bayesclick" in lines[2]
    assert "click rate by rank" in lines[3]


def test_predictions_name_their_rows_when_pages_are_scattered(frame, saved, small_chunks):
    shuffled, post = frame.sample(frac=1, random_state=0), bc.load(saved)
    shuffled.to_parquet("new.parquet", index=False)
    found = facts("predict", saved, "new.parquet", "--weights", "--clip", 3)
    table = pd.read_csv("new.predictions.csv").sort_values("row")
    np.testing.assert_array_equal(table[["page", "doc"]], shuffled[["page", "doc"]])
    np.testing.assert_allclose(table["click_chance"], post.predict(shuffled), rtol=1e-6)
    np.testing.assert_allclose(table["weight"], post.click_weights(shuffled, clip=3)["weight"])
    assert found["report"] == {"weights clipped": table["clipped"].sum()}


def test_rankings_without_clicks_are_predicted_and_simulated(frame, saved):
    rankings, post = frame.drop(columns="click"), bc.load(saved)
    rankings.to_csv("new.csv", index=False)
    run("predict", saved, "new.csv", "-o", "out.parquet")
    chances = pd.read_parquet("out.parquet")["click_chance"]
    np.testing.assert_allclose(chances, post.predict(rankings, conditional=False))
    run("simulate", saved, "new.csv", "--seed", 3)
    simulated = bc.read_log("new.simulated.csv")
    np.testing.assert_array_equal(simulated.click, post.simulate(rankings, seed=3).click)
    assert list(simulated.features) == ["category", "price", "device", "hour"]


@pytest.mark.parametrize("format", FORMATS)
def test_export_needs_only_a_format(saved, format):
    found = facts("export", saved, "--format", format)
    assert found["files"][0] == "shop" + applying._EXPORT_SUFFIXES[format]
    assert sorted(found["files"]) == sorted(os.listdir())
    assert found["pairs"] == len(bc.load(saved).judgments())


def test_export_passes_its_options_on_and_warns_in_one_line(saved):
    Path("search.json").write_text('{"query": {"match": {"title": "{{query}}"}}}')
    result = run(
        *("export", saved, "-f", "elasticsearch", "-o", "a.json", "--request", "search.json"),
        *("--by", "lower", "--min-impressions", 5, "--thresholds", "0.1,0.3"),
    )
    assert result.stderr.startswith("Warning: ")
    assert result.stderr.endswith("name it with --index.\n")
    bc.load(saved).export(
        "b.json", "elasticsearch", index="a", request=json.loads(Path("search.json").read_text()),
        by="lower", min_impressions=5, thresholds=[0.1, 0.3],
    )  # fmt: skip
    assert Path("a.json").read_text() == Path("b.json").read_text()


def test_events_go_to_judgments_in_two_commands():
    events = []
    for page in range(30):
        items, time = [{"id": doc} for doc in np.roll(list("abc"), page)], {"timestamp": page}
        events.append({"event": "ranking", "id": str(page), "items": items, **time})
        tap = {"event": "interaction", "id": f"t{page}", "type": "tap", "item": "b", **time}
        events.append(tap | {"ranking": str(page)})
    Path("events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    run("fit", "events.jsonl", "--click-actions", "tap")
    run("export", "events.bayesclick", "--format", "quepid")
    assert Path("events.quepid.csv").read_text().startswith("query,docid,rating\nall,b,3\n")


def test_the_method_reaches_the_library(log, monkeypatch):
    monkeypatch.setattr("bayesclick.inference.train.NUTS_RESULTS", 100)
    assert "NUTS takes up to 100 results" in failure("fit", log, "--method", "nuts")


def test_a_logs_text_stays_text():
    Path("log.csv").write_text("page,query,doc,click\n1,=1+1,a\x1b[2J,1\n1,=1+1,b,0\n")
    assert "a\\x1b[2J" in run("fit", "log.csv", "-m", "pbm").stdout
    assert set(pd.read_csv("log.relevance.csv")["query"]) == {"'=1+1"}


@pytest.mark.parametrize(
    "arguments",
    [
        "fit logs/a.csv -o logs/a.csv",
        "fit logs --relevance link.csv",
        "fit logs/a.csv --checkpoint ./logs/../logs/a.csv",
        "fit logs/a.csv --clicks b.csv --relevance b.csv",
        "update a.bayesclick logs/a.csv",
        "predict a.bayesclick logs/*.csv -o logs/a.csv",
        "simulate a.bayesclick b.csv -o b.csv",
        "export a.bayesclick -f csv -o a.bayesclick",
    ],
)
def test_an_input_is_never_overwritten(saved, arguments):
    Path("logs").mkdir()
    inputs = dict.fromkeys(map(Path, ["logs/a.csv", "b.csv"]), b"page,doc,click\n1,a,1\n")
    inputs[Path("a.bayesclick")] = saved.read_bytes()
    for path, content in inputs.items():
        path.write_bytes(content)
    Path("link.csv").symlink_to("logs/a.csv")
    assert "is an input" in failure(*arguments.split())
    assert {path: path.read_bytes() for path in inputs} == inputs


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fit missing.csv", 1, "no log file at missing.csv"),
        ("fit bad.csv", 1, "bad.csv, row 2: column 'click' holds 'page=1'"),
        ("fit .", 1, "would be read as part of the log"),
        ("fit *.csv", 1, "would be read as part of the log"),
        ("fit log.csv -o nowhere/a", 1, "does not exist"),
        ("fit log.csv -o a --checkpoint a", 1, "two different files"),
        ("fit log.csv --relevance a.xlsx", 1, "End its name in"),
        ("fit log.csv -m dbn --user-features device", 1, "--model unified"),
        ("fit log.csv -m gcm --layout device", 1, "takes a layout. Add --model unified"),
        ("fit log.csv --layout device", 1, "needs the feature column 'device'"),
        ("fit log.csv -m gcm --user-features device", 1, "needs the feature column 'device'"),
        ("fit log.csv --application shop", 1, "does not apply"),
        ("fit log.csv --device abacus", 1, "Use --device 'cpu'"),
        ("fit log.csv --seed -1", 1, "seed must be"),
        ("fit log.csv --fix gamma", 2, "NAME=NUMBER"),
        ("fit log.csv --model nope", 2, "'nope' is not one of"),
        ("fit log.csv bad.csv", 2, "a pattern in quotes"),
        ("compare log.csv -m nope", 1, "no model 'nope'"),
        ("compare log.csv a.bayesclick -m pbm", 1, "not both"),
        ("export log.csv", 1, "not a saved posterior"),
        ("export missing.bayesclick", 1, "no file missing.bayesclick"),
        ("export a -o a.json", 1, "Give --format one of"),
        ("export a -f elasticsearch --request log.csv", 1, "not JSON"),
        ("--nope", 2, "No such option"),
    ],
)
def test_errors_take_one_line_and_write_nothing(arguments, status, message):
    Path("log.csv").write_text("page,doc,click\n1,a,1\n")
    Path("bad.csv").write_text("page,doc,click\n1,a,page=1\n")
    assert message in failure(*arguments.split(), status=status)
    assert sorted(os.listdir()) == ["bad.csv", "log.csv"]


@pytest.mark.parametrize(
    ("source", "name"),
    [("a/day.1.CSV.gz", "day.1"), ("logs/day-*.csv", "day"), ("logs/**/*.csv", "logs"), ("x", "x")],
)
def test_outputs_are_named_after_their_source(source, name):
    assert name_of(source) == name


def test_processes_share_a_fit_and_only_the_first_speaks(log, saved):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    collective = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "bayesclick", "fit", str(log), "-m", "pbm", "-o"]
    workers = [
        subprocess.Popen(
            [*command, rank], env=os.environ | collective | {"RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        spoke = [bool(worker.communicate(timeout=240)[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert (spoke, [worker.returncode for worker in workers]) == ([True, False], [0, 0])
    assert sorted(os.listdir()) == ["0", "0.relevance.csv"]
    scores = [bc.load(path).score(log)["log_likelihood"] for path in ("0", saved)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)

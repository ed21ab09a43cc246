import json

import pytest
from click.testing import CliRunner
from workflow_fits import fitted, split

from bayesclick.cli import main
from bayesclick.example import example_scores, example_titles


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted("dbn").save("shop.bayesclick")
    tables = {"log": split()[1].to_pandas(), "scores": example_scores(), "titles": example_titles()}
    for name, table in tables.items():
        table.to_csv(f"{name}.csv", index=False)
    return tmp_path


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_evaluate_gives_the_librarys_answer():
    line, wanted = "evaluate shop.bayesclick log.csv --scores scores.csv", fitted("dbn")
    facts = json.loads(run(f"{line} --json").stdout)
    wanted = wanted.expected_clicks(example_scores(), split()[1]).loc["difference"]
    for name in ("mean", "lower", "upper"):
        assert facts["difference"][name] == pytest.approx(wanted[name])
    assert facts["held_out_pages"] == 600 and run(line).stdout.startswith(facts["verdict"])
    assert "score" in run("evaluate shop.bayesclick log.csv --scores titles.csv", 1).stderr


def test_report_takes_a_log_or_none_and_never_overwrites_an_input(folder):
    run("report shop.bayesclick")
    assert "was not checked" in (folder / "shop.html").read_text(encoding="utf-8")
    run("report shop.bayesclick log.csv --titles titles.csv --scores scores.csv")
    text = (folder / "shop.html").read_text(encoding="utf-8")
    assert "Is the new ranker better?" in text and " headphones pro<" in text
    assert (
        "is an input" in run("report shop.bayesclick --titles titles.csv -o titles.csv", 1).stderr
    )


def test_the_demo_writes_a_report(folder):
    run("demo --report demo.html")
    assert "The new ranker is better" in (folder / "demo.html").read_text(encoding="utf-8")

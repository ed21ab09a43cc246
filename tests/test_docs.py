"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md"]
PAGES += sorted(
    page for name in ("docs", "models", "inference") for page in (ROOT / name).glob("*.md")
)


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    names = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, name_of(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_an_example_that_prints_shows_its_output(page):
    text = page.read_text()
    for code in examples(page):
        if "print(" in code:
            assert f"{code}```\n\n```text\n" in text, f"Run docs/tools/outputs.py {name_of(page)}"


def test_a_model_of_your_own_takes_under_30_lines():
    assert len(examples(ROOT / "docs" / "own-model.md")[0].splitlines()) < 30

"""The report, as text and in headless Chromium."""

import os
import re
import shutil

import matplotlib
import pandas as pd
import pytest
from workflow_fits import fitted, split

import bayesclick as bc
from bayesclick.example import example_scores, example_titles
from bayesclick.results.export.privacy import private_queries

HOSTILE = '</script><img src=x onerror=alert(1)>{{ 7*7 }} & "ü" 靴'
LONG, SECRET = "w" * 500, "jane.doe@example.com"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    renamed = {"headphones": HOSTILE, "backpack": LONG}
    train, test, scores = (
        x.astype({"query": str}).replace({"query": renamed})
        for x in (split()[0].to_pandas(), split()[1].to_pandas(), example_scores())
    )
    train.loc[train["page"] == 0, "query"] = SECRET
    titles = example_titles().assign(title=lambda x: "<b>" + x["title"])
    post, path = bc.UBM().fit(train), tmp_path_factory.mktemp("report") / "report.html"
    post.to_html(path, log=test, titles=titles, scores=scores, top=1000)
    return post, path


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium") and not os.environ.get("BAYESCLICK_NEEDS_BROWSER"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, report):
    page, trouble = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda x: x.url == report[1].as_uri() or trouble.append(x.url))
    page.goto(report[1].as_uri())
    yield page
    page.close()
    assert not trouble


def listed(page):
    return page.locator("button.opener:visible").all_text_contents()


def test_it_opens_with_three_sentences_and_users_text_stays_text(page):
    sentences = page.locator(".summary p").all_text_contents()
    assert len(sentences) == 3 and "2,400 pages" in sentences[0] and "is better" in sentences[2]
    assert HOSTILE in listed(page) and not page.locator("img").count()
    assert page.locator("ol bdi").first.text_content().startswith("<b>")


def test_the_table_sorts_filters_and_opens(page, report):
    table = report[0].opportunities()
    table = table[(table["total"] > 0) & ~table["query"].isin(private_queries(report[0].state))]
    shortened = table["query"].replace(LONG, LONG[:199] + "…")
    assert listed(page) == shortened.tolist()
    page.get_by_role("button", name="Gain a page").click()
    assert listed(page) == shortened[table["mean"].sort_values(ascending=False).index].tolist()
    page.get_by_role("button", name="Gain a page").click()
    assert listed(page)[0] == shortened[table["mean"].idxmin()]

    page.fill("input", "CHEAP Tent")
    assert listed(page) == ["cheap tent"] and not page.locator("ol:visible").count()
    page.get_by_role("button", name="cheap tent").click()
    better = page.locator("ol:visible").nth(1).locator("small bdi").all_text_contents()
    assert better == report[0].rank(query="cheap tent", by="mean", top=10)["doc"].tolist()


def test_it_fits_a_phone_and_prints(page):
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.emulate_media(media="print")
    assert not page.locator("input").is_visible() and page.pdf().startswith(b"%PDF")


def test_private_queries_are_left_out_and_counted(report):
    post, path = report
    text = path.read_text(encoding="utf-8")
    assert SECRET not in text and re.search(r"does not name \d+ quer", text)
    assert SECRET in post.to_html(top=1000, include_private=True)


def test_it_says_whether_the_model_fits():
    train, test = split()
    assert "matches the clicks on pages that it had not seen" in fitted("dbn").to_html(log=test)
    assert "matches the clicks that it was fitted on" in fitted("dbn").to_html(log=train)
    assert "misses some of what users do" in fitted("cascade").to_html(log=test)
    assert "was not checked" in fitted("dbn").to_html()


def test_titles_come_from_a_file_and_go_to_plots(tmp_path):
    matplotlib.use("Agg")
    log = pd.DataFrame({"page": [0, 0, 0], "doc": ["007", "7", "x"], "click": [1, 0, 0]})
    (tmp_path / "titles.csv").write_text("doc,title\n007,$Bond$\n7,Seven\n7,Later\nx,\n")
    post = bc.PBM().fit(log)
    labels = bc.plots.relevance(post, titles=tmp_path / "titles.csv").get_yticklabels()
    assert {label.get_text() for label in labels} == {"$Bond$", "Seven", "x"}
    with pytest.raises(bc.DataError, match="a title for none"):
        post.to_html(titles={"y": "Why"})


def test_each_layout_has_its_own_curve():
    matplotlib.use("Agg")
    post = bc.Unified(layout="device").fit(split()[1], passes=2)
    assert re.findall("In the layout “<bdi>(.*?)<", post.to_html()) == [
        text.get_text().removeprefix("Unified: ")
        for text in bc.plots.propensities(post).get_legend().get_texts()
    ]
    assert len(bc.plots.propensities(post).lines) == 3

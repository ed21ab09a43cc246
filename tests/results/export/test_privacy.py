"""Queries that one person typed do not leave the team."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.results.export import FORMATS
from bayesclick.results.export.privacy import private_queries

SECRET = "someone@example.com reset password"


def searches(*rows, first=0, docs="abc", top=1):
    """A page for each (query, user)."""
    return pd.DataFrame(
        [
            (first + page, query, user, doc, top + i, (page + i) % 3 == 0)
            for page, (query, user) in enumerate(rows)
            for i, doc in enumerate(docs)
        ],
        columns=["page", "query", "user", "doc", "rank", "click"],
    )


def private(*days, **options):
    post = bc.PBM().fit(bc.ClickLog(days[0], **options), passes=2)
    for day in days[1:]:
        post = post.update(day, passes=2)
    return set(private_queries(post.state))


@pytest.mark.filterwarnings("ignore:Ratings count only")
@pytest.mark.parametrize("format", FORMATS)
def test_no_format_carries_a_private_query_unless_asked(tmp_path, format):
    log = searches(*[("tea", f"user-{i}") for i in range(20)], *[(SECRET, "user-3")] * 20)
    bc.PBM().fit(log, passes=2).save(tmp_path / "post")
    post = bc.load(tmp_path / "post")
    assert b"user-3" not in (tmp_path / "post").read_bytes()
    written = post.export(tmp_path / "out", format)
    assert (written.queries, list(written.report.values())) == (1, [3])
    assert not any(b"someone@" in Path(file).read_bytes() for file in written.files)
    assert post.export(tmp_path / "out", format, include_private=True).queries == 2
    assert SECRET in set(post.judgments()["query"]) & set(post.ranker_data().pairs["query"])


def test_who_counts_as_different_people():
    users = {"once": ["a"], "alone": ["a", "a"], "two": ["a", "b"], "missing": [None, None]}
    users |= {"anonymous": ["anonymous"] * 2, "mixed": ["a", None], "": ["a"]}
    log = searches(*((query, user) for query, each in users.items() for user in each))
    assert private(log) == {"once", "alone"}
    assert private(log.drop(columns="user")) == {"once"}


def test_an_id_that_many_share_is_told_from_a_heavy_user():
    people = [("tea", f"user-{i}") for i in range(200)]
    kiosk = [(f"query {i % 60}", "kiosk") for i in range(120)]
    assert private(searches(*people, *kiosk, *[(SECRET, "heavy")] * 150)) == {SECRET}


def test_searches_add_up_over_updates():
    monday = searches(("alone", "a"), ("two", "a"), ("once", "a"))
    tuesday = searches(("alone", "a"), ("two", "b"), ("new", "b"), first=10)
    assert private(monday, tuesday) == {"alone", "once", "new"}
    assert private(monday.drop(columns="user"), tuesday) == {"once", "new"}


def test_one_search_is_not_made_two():
    common = searches(("tea", None), ("tea", None), first=10)
    once = searches((SECRET, None), docs="aab")
    second_page = searches((SECRET, None), first=1, docs="def", top=4)
    assert private(pd.concat([common, once, second_page])) == {SECRET}
    assert private(pd.concat([common, second_page]), once) == {SECRET}
    lone = pd.concat([common, searches((SECRET, None))]).drop(columns="page")
    assert private(lone, page=None) == {SECRET}
    totals = lone.groupby(["query", "doc", "rank"], as_index=False).agg(
        impressions=("click", "size"), clicks=("click", "sum")
    )
    assert private(totals) == {SECRET}


def test_when_nothing_is_left_the_error_names_the_option(tmp_path):
    post = bc.PBM().fit(searches(*[(SECRET, "a")] * 3))
    with pytest.raises(bc.DataError, match="include_private=True") as error:
        post.export(tmp_path / "out.csv")
    assert "someone" not in str(error.value) and not list(tmp_path.iterdir())


def test_a_file_of_version_1_is_judged_by_its_impressions():
    folder = Path(__file__).parents[2] / "saved" / "version-1"
    post, log = bc.load(folder / "DBN.bayesclick"), pd.read_csv(folder / "log.csv")
    pages = log.groupby("query")["page"].nunique()
    once = set(pages.index[pages == 1])
    assert once <= set(private_queries(post.state)) <= set(pages.index[pages <= 2])
    later = post.update(searches((SECRET, None)))
    assert set(private_queries(later.state).astype(str)) == {
        SECRET,
        *np.array(private_queries(post.state), str),
    }

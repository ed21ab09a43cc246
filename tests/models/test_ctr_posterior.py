"""CTR's intervals and updates against known click rates, and its default fields."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import bayesclick as bc
from bayesclick.experiments.ad_traffic import traffic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(rows, *backbone, **settings):
    return bc.CTR(*backbone, **settings).fit(rows, progress=False)


def updated(rows, size, *backbone):
    post = fit(rows[:size], *backbone)
    for start in range(size, len(rows), size):
        post = post.update(rows[start : start + size], progress=False)
    return post


def covered(post, rows, truth):
    table = post.predict_interval(rows)
    return ((table["lower"] < truth) & (truth < table["upper"])).to_numpy()


def regret(post, rows, p):
    q = post.predict(rows)
    return np.mean(p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q)))


@pytest.mark.parametrize(
    ("backbone", "world"),
    [
        ("fwfm", {}),
        ("fwfm", {"interaction": 0.6}),
        ("ipnn", {"interaction": 0.6}),
        ("lr", {"noise": 0.4}),
    ],
)
def test_intervals_hold_the_true_rate_for_rare_and_common_ads(backbone, world):
    rows, truth = traffic(64_000, **world)
    train, test = rows[:60_000], rows[60_000:]
    hit = covered(fit(train, backbone), test, truth[60_000:])
    rare = test["ad"].map(train["ad"].value_counts()).fillna(0).to_numpy() < 30
    assert 0.82 < hit[rare].mean() < 0.96 and 0.82 < hit[~rare].mean() < 0.96


def test_main_effects_match_the_exact_posterior():
    """Importance sampling is the truth; numeric fields have a fixed prior."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    x = (x - x.mean()) / x.std()
    rows = pd.DataFrame({"x": x, "click": rng.random(400) < expit(-1 + 0.8 * x)})
    level, slope = rng.normal([[-1], [0.8]], 0.4, (2, 20_000))
    logits = level[:, None] + slope[:, None] * x
    weight = (logits * rows["click"].to_numpy() - np.logaddexp(0, logits)).sum(1)
    weight += ((level + 1) ** 2 + (slope - 0.8) ** 2) / 0.32 - level**2 / 20 - slope**2 / 2
    weight = np.exp(weight - weight.max())
    rates = expit(level + 2 * slope)
    mean = np.average(rates, weights=weight)
    sd = np.average((rates - mean) ** 2, weights=weight) ** 0.5
    found = fit(rows, "lr").predict_interval(pd.DataFrame({"x": [2.0]}), draws=4000).iloc[0]
    assert found["mean"] == pytest.approx(mean, abs=0.15 * sd)
    assert found["sd"] == pytest.approx(sd, rel=0.15)


def test_small_updates_gain_what_one_fit_does_and_keep_honest_intervals():
    rows, truth = traffic(34_000)
    train, test, truth = rows[:30_000], rows[30_000:], truth[30_000:]
    post = updated(train, 1500)
    first, last, best = (regret(x, test, truth) for x in (fit(train[:1500]), post, fit(train)))
    assert (first - last) / (first - best) > 0.9
    assert 0.82 < covered(post, test, truth).mean() < 0.96


@pytest.fixture(scope="module")
def post():
    return fit(traffic(20_000)[0])


def test_thompson_sampling_explores_the_ads_that_it_is_unsure_of(post):
    ads = pd.DataFrame({"ad": [0, 1, -5], "site": 3})
    table = post.predict_interval(ads)
    spread = table["sd"] / table["mean"]
    assert spread[2] > 3 * spread[:2].max()
    pages = pd.concat([ads.assign(page=page) for page in range(300)])
    leaders = post.rank(pages, top=1)["ad"].value_counts(normalize=True)
    best, worst = ads["ad"][table["mean"][:2].sort_values(ascending=False).index]
    assert 0.05 < leaders[-5] < 0.95 and leaders[best] > leaders.get(worst, 0)
    ranked = post.rank(ads, by="mean")
    np.testing.assert_allclose(ranked["score"], np.sort(post.predict(ads))[::-1])
    assert ranked["rank"].tolist() == [1, 2, 3]


def test_a_saved_posterior_keeps_its_intervals(tmp_path):
    rows = traffic(8000, interaction=1.5, ads=20)[0]
    post = fit(rows, "deepfm", options={"dim": 4, "hidden": [8]})
    post.save(tmp_path / "ctr")
    assert not post.notes
    pd.testing.assert_frame_equal(
        *(x.predict_interval(rows[:20]) for x in (post, bc.load(tmp_path / "ctr")))
    )


def test_a_fit_says_what_it_did_not_learn(post):
    rows = traffic(5000)[0]
    noise = rows.assign(click=np.random.default_rng(1).permutation(rows["click"]))
    assert "learned nothing" in updated(noise, 1000).notes[0]
    assert "main effects alone" in post.notes[0] and not fit(rows, "lr").notes


def test_a_file_of_version_1_says_that_its_intervals_need_a_refit():
    folder = Path(__file__).parents[1] / "saved" / "version-1"
    old = bc.load(folder / "CTR.bayesclick")
    for each in (old, old.update(folder / "rows.csv", progress=False)):
        assert "need a refit" in str(each.notes)


def test_totals_give_the_fit_and_the_score_of_their_impressions():
    rows, _ = traffic(20_000, ads=50)
    sums = rows.groupby(["ad", "site"])["click"].agg(hits="sum", views="size").reset_index()
    report = sums.assign(CTR=sums["hits"] / sums["views"], paid=0.3 * sums["hits"])
    post = fit(report, impressions="views", click="hits")
    assert post.model.fields == ("ad", "site")
    single, cells = fit(rows), sums[["ad", "site"]]
    np.testing.assert_allclose(post.predict(sums), single.predict(cells), rtol=0.03)
    widths = post.predict_interval(sums)["sd"] / single.predict_interval(cells)["sd"]
    assert widths.median() == pytest.approx(1, abs=0.1)
    names = ["log_likelihood", "perplexity", "auc", "rmse", "impressions"]
    totals = sums.rename(columns={"hits": "clicks", "views": "impressions"})
    np.testing.assert_allclose(*(single.score(x)[names] for x in (totals, rows)))


@pytest.mark.parametrize("model", [bc.CTR("lr", fields=["doc"]), bc.MF(0), bc.PBM()], ids=repr)
def test_perplexity_is_the_mean_over_ranks_for_every_model(model):
    log = bc.example_log(300)
    table, post = log.to_pandas(), model.fit(log, progress=False)
    each = np.log(np.abs(post.predict(log) + table["click"] - 1)).groupby(table["rank"]).mean()
    for source in (log, table):
        scores = post.score(source)
        assert scores["perplexity"] == pytest.approx(np.exp(-each).mean())
        assert scores["pages"] == 300


def test_tags_have_a_weight_each_and_interact(tmp_path):
    rng, names = np.random.default_rng(0), np.array(list("abcdefgh"))
    has, site = rng.random((12_000, 8)) < 0.25, rng.integers(2, size=12_000)
    truth = expit(has @ np.linspace(-1, 1, 8) + 2 * has[:, 3] * (2 * site - 1) - 1)
    tags = [list(rng.permutation(names[row])) for row in has]
    rows = pd.DataFrame({"site": site, "tags": tags, "click": rng.random(12_000) < truth})
    post = fit(rows, options={"dim": 8})
    assert regret(post, rows, truth) < min(0.012, regret(fit(rows, "lr"), rows, truth) / 3)
    rows[:50].to_parquet(tmp_path / "rows.parquet")
    np.testing.assert_allclose(
        post.predict(tmp_path / "rows.parquet"), post.predict(rows)[:50], 1e-5
    )
    spelled = pd.DataFrame({"site": 0, "tags": [["a", "b"], ("b", "a", "a"), "a", ["a"], [], None]})
    np.testing.assert_allclose(*post.predict(spelled).reshape(3, 2).T, rtol=1e-5)
    later = post.update(rows[:500].assign(tags=[["new", "a"]] * 500), progress=False)
    assert later.predict_interval(spelled).notna().all().all()
    with pytest.raises(bc.DataError, match="'tags' holds 101 values"):
        post.predict(pd.DataFrame({"site": [0], "tags": [list(range(101))]}))


CLICK = np.random.default_rng(0).random(2000) < 0.1
AMOUNT = np.random.default_rng(1).uniform(20, 200, 2000)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.where(CLICK & (AMOUNT > 100), AMOUNT, np.nan), "gives the click away"),
        (CLICK * AMOUNT, "gives the click away"),
        (CLICK & (AMOUNT > 180), "gives the click away"),
        (~CLICK, "gives the click away"),
        (np.where(CLICK, None, np.where(AMOUNT > 90, "scrolled", "left")), "gives the click away"),
        (AMOUNT + 500 * CLICK, "gives the click away"),
        ([f"r{i}" for i in range(2000)], "nearly unique"),
        (pd.date_range("2026-01-01", periods=2000, freq="s"), "nearly unique"),
        ([f"p{i % 30}@example.com" for i in range(2000)], "e-mail addresses"),
        ([[f"p{i % 30}@example.com", "x"] for i in range(2000)], "e-mail addresses"),
    ],
)
def test_an_unsafe_column_is_left_out_unless_it_is_named(values, reason, tmp_path):
    rows = pd.DataFrame({"ad": np.arange(2000) % 20, "extra": values, "click": CLICK})
    post = fit(rows, "lr")
    assert post.model.fields == ("ad",)
    assert "'extra'" in post.notes[0] and reason in post.notes[0]
    post.save(tmp_path / "ctr")
    assert b"@example.com" not in (tmp_path / "ctr").read_bytes()
    assert fit(rows, "lr", fields=["ad", "extra"]).model.fields == ("ad", "extra")


@pytest.mark.parametrize("cell", [{"a": 1}, [[1], [2]], [0.5, 1.5]])
def test_records_and_vectors_are_left_out_or_refused_by_name(cell):
    rows = pd.DataFrame({"ad": np.arange(50) % 5, "extra": [cell] * 50, "click": CLICK[:50]})
    assert "'extra'" in fit(rows, "lr").notes[0]
    with pytest.raises(bc.DataError, match="'extra' holds records or vectors"):
        fit(rows, "lr", fields=["extra"])


def test_ids_numbers_and_strong_honest_fields_stay():
    rng = np.random.default_rng(0)
    score, brand = rng.normal(size=3000), rng.random(3000) < 0.1
    click = rng.random(3000) < np.where(brand, 0.8, expit(3 * score - 1))
    rows = pd.DataFrame({"user": np.arange(3000), "score": score, "brand": brand, "click": click})
    assert fit(rows, "lr").model.fields == ("user", "score", "brand")


def test_draws_leave_the_backbone_as_it_was():
    rows = traffic(8000, interaction=1.5, ads=20)[0]
    post = fit(rows, options={"dim": 4})
    before = post.predict(rows)
    with torch.no_grad():
        post.predict_interval(rows[:50])
    np.testing.assert_array_equal(post.predict(rows), before)

import threading
from functools import reduce

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from oracle import CLICK_MODELS, coverage, examination, known

import bayesclick as bc
from bayesclick.experiments.worlds import simulate
from bayesclick.inference import stream, update


@pytest.fixture(autouse=True)
def no_replay_buffer(monkeypatch):
    """These logs are small enough to be fitted again whole, which would hide the streaming."""
    monkeypatch.setattr(stream, "_REPLAY_RESULTS", 0)


def parts(log, count):
    size = len(log) // count
    return [log[start : start + size] for start in range(0, size * count, size)]


def held_out(post, log):
    return post.score(log)["log_likelihood"]


@pytest.mark.parametrize("name", CLICK_MODELS)
def test_ten_updates_end_where_one_fit_does(name):
    log, truth = known(name, 22_000)
    (*days, test), model = parts(log, 11), getattr(bc, name)()
    post = model.fit(days[0])
    for day in days[1:]:
        post = post.update(day)
    found = post.estimates("attractiveness").merge(truth).query("impressions >= 300")

    assert post.converged and post.state.pages == 20_000
    assert held_out(post, test) == pytest.approx(
        held_out(model.fit(pd.concat(days)), test), abs=3e-4
    )
    assert coverage(found, found["attractiveness"]) > 0.8
    if name == "PBM":
        np.testing.assert_allclose(post.propensities()["mean"], examination(6), rtol=0.06)


@pytest.mark.parametrize("name", ["PBM", "DBN", "GCM"])
def test_an_update_of_touched_queries_alone_equals_one_of_all(name, monkeypatch, tmp_path):
    log = known(name, 6000, queries=1500)[0]
    first, small = log[:-360], parts(log[-360:], 3)
    predictors = getattr(bc, name)().predictors()
    # Such an update leaves the priors' scales alone, so fix them for both.
    priors = {
        predictor.table(term): term.scale or 0.4
        for predictor in predictors
        for term in predictor.terms
    }
    start = getattr(bc, name)(priors=priors).fit(first)
    everything = start.update(small[0]).update(small[1]).update(small[2])
    monkeypatch.setattr(update, "_ALWAYS_WHOLE", 0)
    touched = start.update(small[0]).update(small[1]).update(small[2])
    touched.save(tmp_path / "post")

    assert (
        len(touched.state.guide.recent) and touched.state.guide.settled is start.state.guide.settled
    )
    expected = everything.relevance().set_index("doc").sort_index()
    for post in (touched, bc.load(tmp_path / "post")):
        found = post.relevance().set_index("doc").sort_index()
        pd.testing.assert_frame_equal(found, expected, atol=0.005)


def test_a_small_log_is_fitted_again_until_it_outgrows_the_backlog(monkeypatch):
    monkeypatch.setattr(stream, "_REPLAY_RESULTS", 4000)
    a, b, c = parts(known("DBN", 900)[0], 3)
    updated, whole = bc.Cascade().fit(a).update(b), bc.Cascade().fit(pd.concat([a, b]))
    np.testing.assert_allclose(updated.predict(c), whole.predict(c), atol=0.01)
    assert updated.report == whole.report and len(updated.state.replay_buffer) == 600
    assert updated.update(c).state.replay_buffer is None
    assert updated.update(c[:6], discount=0.9).state.replay_buffer is None


def test_branches_disturb_neither_their_source_nor_each_other():
    a, b, c = parts(known("DBN", 900)[0], 3)
    b, c = b.assign(doc=b["doc"] + 1000), c.assign(doc="new " + c["doc"].astype(str))
    source = bc.DBN().fit(a)
    before, alone = source.relevance(), source.update(b).relevance()
    other, again = source.update(c), source.update(b)
    pd.testing.assert_frame_equal(source.relevance(), before)
    pd.testing.assert_frame_equal(again.relevance(), alone)
    assert set(other.relevance()["doc"]) == {*a["doc"].astype(str), *c["doc"]}


def test_a_failed_update_leaves_the_posterior_as_it_was():
    a, b = parts(known("PBM", 600)[0], 2)
    post = bc.PBM().fit(a)
    before = post.relevance()
    with pytest.raises(bc.DataError, match="click"):
        post.update(iter([b.assign(doc=b["doc"] + 999), b.assign(click=-1)]))
    pd.testing.assert_frame_equal(post.relevance(), before)


def test_a_discount_follows_a_log_that_drifts():
    (old, _), (new, _) = known("PBM", 6000), known("PBM", 3000, seed=1)
    post, (day, test) = bc.PBM().fit(old), parts(new, 2)
    forgetful, faithful = post.update(day, discount=0.05), post.update(day)
    assert held_out(forgetful, test) > held_out(faithful, test) + 0.01
    assert forgetful.relevance()["sd"].mean() > faithful.relevance()["sd"].mean()
    assert forgetful.relevance()["impressions"].sum() == len(old) + len(day)


@pytest.mark.parametrize("name", ["UBM", "DBN", "GCM"])
@pytest.mark.parametrize("order", [["page"], ["query", "page"]], ids=["by time", "by query"])
def test_a_stream_of_chunks_ends_where_one_fit_does(name, order, monkeypatch):
    log, model = known(name, 12_000)[0], getattr(bc, name)()
    train, test = log[:60_000], log[60_000:]
    expected, sizes, fit_chunk = held_out(model.fit(train), test), [], stream.update_sharded

    def counted(guide, model, rows, *others):
        sizes.append(len(rows))
        return fit_chunk(guide, model, rows, *others)

    monkeypatch.setattr(stream, "_POOLED_RESULTS", 1)
    monkeypatch.setattr(stream, "update_sharded", counted)
    post = model.fit(iter(parts(train.sort_values([*order, "rank"]), 5)))
    assert sizes == [2000] * 5
    assert held_out(post, test) == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("users", ["skim", "moods"])
def test_updates_of_rare_queries_do_not_run_off_as_a_prior_widens(users):
    log = bc.ClickLog(simulate(users, 4000, 4000, shuffle=0.1).log)
    train, test = log.take(np.arange(3000)), log.take(np.arange(3000, 4000))
    first, *days = map(train.take, np.array_split(np.arange(3000), 10))
    post = reduce(bc.Posterior.update, days, bc.PBM().fit(first))
    assert post.converged
    assert held_out(post, test) == pytest.approx(held_out(bc.PBM().fit(train), test), abs=2e-3)


def test_an_iterator_is_read_once_and_the_order_of_rows_hardly_matters():
    log = known("DBN", 6000)[0]
    train, test = log[:30_000], log[30_000:]
    expected = held_out(bc.DBN().fit(chunks := iter(parts(train, 5))), test)
    shuffled = train.sample(frac=1, random_state=0)
    assert held_out(bc.DBN().fit(shuffled), test) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(bc.DataError, match="empty"):
        bc.DBN().fit(chunks)


def test_small_first_updates_need_the_replay_buffer(monkeypatch):
    """Sites made from a few pages are expanded far from where the fit will end."""
    log = known("DBN", 1300)[0]
    days, test = [*parts(log[:360], 6), log[360:1800]], log[1800:]

    def gap():
        post = reduce(bc.Posterior.update, days[1:], bc.DBN().fit(days[0]))
        return np.abs(post.predict(test) - bc.DBN().fit(log[:1800]).predict(test)).mean()

    without = gap()
    monkeypatch.undo()
    assert gap() < without / 2


def test_each_chunk_adds_its_own_overlap():
    first, later = known("DBN", 1500, queries=500)[0], known("DBN", 12_000, queries=4000)[0]
    later = later.assign(page=later["page"] + 10**5, query=later["query"] + 500)
    post, alone = bc.DBN().fit(first), bc.DBN().fit(later).state.guide.precisions["attractiveness"]
    post.state.guide.precisions["attractiveness"] = 0.8
    after = post.update(later).state.guide.precisions["attractiveness"]
    assert after == pytest.approx((0.8 + 8 * alone) / 9, abs=0.06)


@pytest.mark.parametrize("name", ["PBM", "DBN", "GCM"])
def test_one_look_is_close_and_says_that_it_is_rough(name):
    log, model = known(name, 22_000)[0], getattr(bc, name)()
    train, test = log[:120_000], log[120_000:]
    post = model.fit(train, passes=1)
    assert held_out(post, test) > held_out(model.fit(train), test) - 0.003
    assert any("rough" in note for note in post.notes)


def test_a_warm_start_from_a_sample_changes_nothing(monkeypatch):
    log = known("CCM", 6000)[0]
    expected = bc.CCM().fit(log).predict(log)
    monkeypatch.setattr(update, "_LARGE_PAGES", 1000)
    np.testing.assert_allclose(bc.CCM().fit(log).predict(log), expected, atol=0.01)


def test_threads_and_global_state_are_left_alone():
    jobs = [(getattr(bc, name)(), known(name, 1500)[0]) for name in ("DBN", "UBM", "GCM")]
    state = torch.get_rng_state(), np.random.get_state()[1].copy(), torch.get_num_threads()
    names, expected, found = set(pyro.get_param_store()), [m.fit(x).predict(x) for m, x in jobs], {}

    def work(i):
        found[i] = jobs[i][0].fit(jobs[i][1]).predict(jobs[i][1])

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(jobs))]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for i, values in enumerate(expected):
        np.testing.assert_array_equal(found[i], values)
    assert torch.equal(state[0], torch.get_rng_state()) and state[2] == torch.get_num_threads()
    assert (state[1] == np.random.get_state()[1]).all() and names == set(pyro.get_param_store())

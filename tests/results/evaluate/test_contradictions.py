"""A classic model says when its log contradicts it, and is quiet on its own users."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import bayesclick as bc
from bayesclick.experiments.worlds import WORLDS, Users, simulate
from bayesclick.results.evaluate.contradictions import contradictions


@cache
def log_of(name):
    return simulate(name, 15_000, 40).log


def said(model, log):
    return " ".join(contradictions(model.fit(log).state))


@pytest.mark.parametrize(
    ("model", "world", "sign"),
    [
        (bc.DBN, "pbm", "fall with rank"),
        (bc.GCM, "pbm", "fall with rank"),
        (bc.UBM, "trust", "fall with rank"),
        (bc.PBM, "ubm", "clicks above"),
        (bc.UBM, "dbn", "go on after a click"),
        (bc.UBM, "bots", "bots"),
    ],
)
def test_a_wrong_model_says_so(model, world, sign):
    note = said(model(), log_of(world))
    assert sign in note and f"contradicts {model.__name__}" in note and "bc.Unified" in note


@pytest.mark.parametrize(
    ("model", "world"), [(bc.PBM, "pbm"), (bc.UBM, "pbm"), (bc.UBM, "ubm"), (bc.DBN, "dbn")]
)
def test_a_model_is_quiet_on_its_own_users(model, world):
    assert not model().fit(log_of(world)).notes


def test_forgetting_old_pages_is_no_contradiction():
    log = simulate("pbm", 30_000, 600).log
    post = bc.PBM().fit(log[log["page"] < 27_000])
    assert not post.update(log[log["page"] >= 27_000], discount=0.05).notes


def test_drift_is_noticed_and_the_note_is_saved(tmp_path):
    post = bc.PBM().fit(simulate(replace(WORLDS["drift"], drift=0.2), 15_000, 40).log)
    post.save(tmp_path / "post")
    assert "over time" in post.notes[-1] and bc.load(tmp_path / "post").notes == post.notes


def test_a_grid_whose_second_cell_is_read_most_is_noticed():
    users = Users("", lambda rank, last, device: np.where(rank == 2, 1.0, 0.6))
    assert "fall with rank" in said(bc.PBM(), simulate(users, 5000, 20, shuffle=3).log)


def test_a_chain_says_that_it_cannot_read_gaps():
    log = log_of("pbm").query("page < 3000")
    lone = log.groupby("page").sample(1, random_state=0)
    second = log.assign(rank=log["rank"] + 10 * (log["page"] % 20 == 0))
    for each in (lone, second):
        assert "skip ranks" in said(bc.DBN(), each) and "skip ranks" not in said(bc.PBM(), each)
    assert "at rank 1" in said(bc.PBM(), log.assign(rank=log["rank"] + 10))

"""Bots, and the notes of contradicted models, on the simulated worlds: python inference/users.py"""

from itertools import product

import pandas as pd

import bayesclick as bc
from bayesclick.experiments.worlds import BOTS, DAYS, simulate
from bayesclick.results.evaluate.contradictions import contradictions


class ScreenedUBM(bc.UBM):
    screens_users = True


def fitted(model: bc.ClickModel, log: pd.DataFrame, updates: int = 1) -> bc.Posterior:
    first, *later = (day for _, day in log.groupby(log["page"] * updates // (len(log) // 10)))
    post = model.fit(first, progress=False)
    for day in later:
        post = post.update(day, progress=False)
    return post


def bots() -> None:
    world = simulate("bots", seed=50)
    log, person = world.log, world.log["user"] >= BOTS
    shared = log.assign(user=log["user"].mask(person & (log["user"] % 2 == 0), -1))
    posts = {
        "UBM": fitted(bc.UBM(), log),
        "UBM on the people alone": bc.UBM().fit(log[person], progress=False),
        "screened": fitted(ScreenedUBM(), log),
        "screened, half share an id": fitted(ScreenedUBM(), shared),
        "the same in daily updates": fitted(ScreenedUBM(), shared, DAYS),
    }
    for name, post in posts.items():
        coverage, rmse = world.accuracy(post.relevance(), least_impressions=300)
        print(f"{name}: coverage {coverage:.2f}, RMSE {rmse:.3f}")


def false_alarms() -> None:
    own = {"pbm": bc.PBM(), "ubm": bc.UBM(), "dbn": bc.DBN()}
    sizes = ((300, 30), (3000, 1), (3000, 2000), (20_000, 100), (80_000, 1200))
    cases = list(product(own, sizes, (0.0, 0.3, 1.0)))
    alarms = sum(
        bool(contradictions(fitted(own[name], simulate(name, *size, shuffle, seed).log).state))
        for seed, (name, size, shuffle) in enumerate(cases, 1000)
    )
    print(f"{alarms} false alarms in {len(cases)} fits")


if __name__ == "__main__":
    bots()
    false_alarms()

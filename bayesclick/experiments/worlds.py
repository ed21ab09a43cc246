"""Simulated logs from ten kinds of users, with the truth that a fit should recover.

A result is clicked if the user has not left, reads it, and is attracted:

    P(click at rank r) = P(still there) * reads[layout, r, last click] * attracted
    attracted          = a * keeps[r] + (1 - a) * undeserved[r]
    a                  = sigmoid(appeal of the pair on that day + keenness of the visit)

Each kind of user is a setting of these terms. The module shares no code with the likelihoods that
it is used to check, and its link is logistic where theirs is probit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit, roots_hermitenorm

from bayesclick.errors import DataError

RESULTS, CANDIDATES, DAYS, BOTS = 10, 20, 30, 20
DEVICES = ("desktop", "phone")
_START, _DAY = np.datetime64("2026-03-01T00:00:00"), 86_400

Reading = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""The probability of reading a result, from its rank, the last clicked rank or 0, and device."""


def _by_rank(power: float) -> Reading:
    return lambda rank, last, device: rank**-power


def _by_last_click(rank: np.ndarray, last: np.ndarray, device: np.ndarray) -> np.ndarray:
    distance = np.maximum(rank - last, 1)
    return np.where(last > 0, 0.94 ** (rank - 1) * distance**-0.55, rank**-0.75)


def _on_a_grid(rank: np.ndarray, last: np.ndarray, device: np.ndarray) -> np.ndarray:
    row, column = np.divmod(rank.astype(int) - 1, np.array([5, 2])[device])
    return np.array([0.5, 0.72])[device] ** row * np.array([1, 0.88, 0.92, 0.68, 0.5])[column]


@dataclass(frozen=True)
class Users:
    """How one kind of user behaves. The defaults are the position-based model's users.

    Attributes
    ----------
    persistence
        The probability of going on to the next result. With None, no one leaves. Otherwise a
        click that satisfies also ends the visit.
    trust
        The probability that an unattractive result is clicked at rank 1. It falls as 1 / rank.
    keenness, drift
        Standard deviations on the logit scale: between visits, and of a pair's step each day.
    bots
        The share of pages that programs make.
    ranker, inverted
        The weight of appeal in the ranker's score, whose noise is 1; and the share of queries
        for which the ranker is upside down.
    """

    description: str
    reads: Reading = field(default=_by_rank(0.7), repr=False)
    persistence: float | None = None
    trust: float = 0.0
    keenness: float = 0.0
    drift: float = 0.0
    bots: float = 0.0
    ranker: float = 0.5
    inverted: float = 0.0

    def attracted(self, appeal: np.ndarray, rank: np.ndarray | int) -> np.ndarray:
        deserved = expit(appeal)
        if not self.trust:
            return deserved
        return deserved * (0.98 - 0.012 * (rank - 1)) + (1 - deserved) * self.trust / rank

    def going_on(self, satisfaction: np.ndarray) -> tuple[np.ndarray, float]:
        """The probabilities of reaching the next result: after a click, and otherwise."""
        if self.persistence is None:
            return np.ones_like(satisfaction), 1.0
        return self.persistence * (1 - satisfaction), self.persistence

    def visits(self) -> list[tuple[float, float]]:
        """Gauss-Hermite nodes of a visit's keenness, each with its weight."""
        nodes, weights = roots_hermitenorm(21 if self.keenness else 1)
        return list(zip(self.keenness * nodes, weights / weights.sum(), strict=True))


WORLDS = {
    "pbm": Users("Lower ranks are read less often."),
    "ubm": Users("Results are read more often just below a click.", _by_last_click),
    "dbn": Users("Users read downwards until satisfied or tired.", _by_rank(0), persistence=0.9),
    "skim": Users("The same, but lower results may go unread.", _by_rank(0.3), persistence=0.9),
    "trust": Users("High results are clicked even when they are poor.", trust=0.35),
    "moods": Users("Some visits are much keener than others.", keenness=1.2),
    "grid": Users("Results lie in five columns on a desktop, and two on a phone.", _on_a_grid),
    "bots": Users("Twenty crawlers and click frauds make 5% of the pages.", bots=0.05),
    "drift": Users("Relevance changes a little every day.", drift=0.12),
    "broken": Users("A good ranker is upside down for one query in ten.", ranker=1.5, inverted=0.1),
}


@dataclass(frozen=True)
class World:
    """A log, and the truth about the people in it on its last day.

    Attributes
    ----------
    log
        The columns `page, query, doc, rank, click, user, time, device`. A document belongs to one
        query, and its id indexes `appeal` and `satisfaction`.
    satisfied
        For each row of `log`, whether it is a click that satisfied.
    by_bot, inverted
        For each page, whether a program made it; for each query, whether its ranker is upside down.
    """

    users: Users
    log: pd.DataFrame
    appeal: np.ndarray
    satisfaction: np.ndarray
    satisfied: np.ndarray
    by_bot: np.ndarray
    inverted: np.ndarray

    @property
    def truth(self) -> pd.DataFrame:
        """Each pair's `relevance` (its click probability at rank 1), and its `impressions`."""
        users, doc = self.users, np.arange(len(self.appeal))
        relevance = sum(w * users.attracted(self.appeal + keen, 1) for keen, w in users.visits())
        return pd.DataFrame({"query": doc // CANDIDATES, "doc": doc}).assign(
            relevance=relevance,
            satisfaction=self.satisfaction,
            impressions=np.bincount(self.log["doc"], minlength=len(doc)),
        )

    def click_probabilities(self, rankings: pd.DataFrame) -> np.ndarray:
        """[page, rank], for pages of one length, by id. Reads `page, doc, rank, device`."""
        rows = rankings.sort_values(["page", "rank"])
        doc = rows["doc"].to_numpy(int).reshape(rows["page"].nunique(), -1)
        device = pd.Index(DEVICES).get_indexer(rows["device"].iloc[:: doc.shape[1]])[:, None]
        users, result = self.users, np.zeros(doc.shape)
        after_click, otherwise = users.going_on(self.satisfaction[doc])
        for keenness, weight in users.visits():
            there = np.ones((len(doc), 1))  # and the last click was at rank 0, 1, 2, ...
            for i in range(doc.shape[1]):
                reads = users.reads(np.array(i + 1.0), np.arange(i + 1), device)
                clicks = there * reads * users.attracted(self.appeal[doc[:, [i]]] + keenness, i + 1)
                result[:, i] += weight * clicks.sum(1)
                there = np.c_[(there - clicks) * otherwise, clicks.sum(1) * after_click[:, i]]
        return result

    def expected_clicks(self, rankings: pd.DataFrame) -> np.ndarray:
        """The clicks that people would give each page, in order of id."""
        return self.click_probabilities(rankings).sum(1)

    def candidate(self, noise: float, seed: int = 0) -> pd.DataFrame:
        """Another ranker's `query, doc, score`: appeal plus noise. The log's ranker has noise 2."""
        error = np.random.default_rng([seed, len(self.appeal)]).normal(0, noise, len(self.appeal))
        return self.truth[["query", "doc"]].assign(score=self.appeal + error)

    def reranked(self, scores: pd.DataFrame, log: pd.DataFrame | None = None) -> pd.DataFrame:
        """The pages of `log`, by default this world's, in order of `scores` and with no clicks."""
        rows = (self.log if log is None else log).drop(columns="click")
        score = rows["doc"].map(scores.set_index("doc")["score"])
        rank = score.groupby(rows["page"]).rank(method="first", ascending=False).astype(int)
        return rows.assign(rank=rank).sort_values(["page", "rank"], ignore_index=True)

    def accuracy(self, relevance: pd.DataFrame, least_impressions: int = 1) -> tuple[float, float]:
        """The share of a `relevance()` table's intervals that hold the truth, and its RMSE."""
        truth = self.truth.take(relevance["doc"].to_numpy(int))
        often = (truth["impressions"] >= least_impressions).to_numpy()
        true, found = truth["relevance"].to_numpy()[often], relevance[often]
        held = (found["lower"] <= true) & (true <= found["upper"])
        return float(held.mean()), float(np.sqrt(np.mean((found["mean"] - true) ** 2)))


def simulate(
    users: str | Users,
    pages: int = 150_000,
    queries: int = 1200,
    shuffle: float = 0.7,
    seed: int = 0,
) -> World:
    """Thirty days of searches by one of the `WORLDS`' users. Queries follow Zipf's law.

    `shuffle` is the noise in the ranker's scores from page to page: at 0, ranks never change.
    """
    if isinstance(users, str):
        if users not in WORLDS:
            raise DataError(f"There is no world called {users!r}. Use one of {list(WORLDS)}.")
        users = WORLDS[users]
    rng = np.random.default_rng([seed, 2027])
    appeal = rng.normal(rng.normal(-1, 0.5, (queries, 1)), 1, (queries, CANDIDATES))
    satisfaction = rng.beta(2, 2, appeal.size)
    inverted = np.diff(np.floor(np.arange(queries + 1) * users.inverted + 0.5)) > 0
    score = rng.normal(users.ranker * appeal) * np.where(inverted, -1, 1)[:, None]

    popularity = 1 / np.arange(1, queries + 1)
    query = rng.choice(queries, pages, p=popularity / popularity.sum())
    by_bot = rng.random(pages) < users.bots
    user = np.where(by_bot, rng.integers(BOTS, size=pages), BOTS + rng.choice(pages, pages) // 2)
    query[by_bot] = rng.integers(min(queries, 150), size=BOTS)[user[by_bot]]
    seconds, device = np.sort(rng.integers(DAYS * _DAY, size=pages)), rng.integers(2, size=pages)
    noisy = rng.normal(score[query], shuffle)
    doc = CANDIDATES * query[:, None] + np.argsort(-noisy, 1)[:, :RESULTS]

    daily = appeal.ravel() + rng.normal(0, users.drift, (DAYS, appeal.size)).cumsum(0)
    felt = daily[seconds[:, None] // _DAY, doc] + rng.normal(0, users.keenness, (pages, 1))
    click, satisfied = _browse(users, felt, satisfaction[doc], device, rng)
    # Half of the bots never click. The others promote a result from the middle of their query.
    promoted = np.argsort(-score, 1)[query, RESULTS // 2 - 1] + CANDIDATES * query
    click[by_bot] = ((doc == promoted[:, None]) & (user[:, None] < BOTS // 2))[by_bot]
    satisfied[by_bot] = False

    log = pd.DataFrame(
        {
            "page": np.arange(pages).repeat(RESULTS),
            "query": query.repeat(RESULTS),
            "doc": doc.ravel(),
            "rank": np.tile(np.arange(1, RESULTS + 1), pages),
            "click": click.ravel().astype(np.int8),
            "user": user.repeat(RESULTS),
            "time": (_START + seconds).repeat(RESULTS),
            "device": pd.Categorical.from_codes(device.repeat(RESULTS), list(DEVICES)),
        }
    )
    return World(users, log, daily[-1], satisfaction, satisfied.ravel(), by_bot, inverted)


def _browse(
    users: Users,
    appeal: np.ndarray,
    satisfaction: np.ndarray,
    device: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """[page, rank]: the clicks of people who go down their pages, and those that satisfied."""

    def happens(probability: np.ndarray | float) -> np.ndarray:
        return rng.random(len(appeal)) < probability

    click, satisfied = np.zeros((2, *appeal.shape), bool)
    left, last = np.zeros(len(appeal), bool), np.zeros(len(appeal), int)
    for i in range(appeal.shape[1]):
        read = ~left & happens(users.reads(np.array(i + 1.0), last, device))
        click[:, i] = read & happens(users.attracted(appeal[:, i], i + 1))
        satisfied[:, i] = click[:, i] & happens(satisfaction[:, i])
        last = np.where(click[:, i], i + 1, last)
        if users.persistence is not None:
            left |= satisfied[:, i] | ~happens(users.persistence)
    return click, satisfied

"""A simulated shop search, to try things on."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr

from bayesclick.data.arrays import run_starts
from bayesclick.data.log import ClickLog
from bayesclick.distributions.page import Chain
from bayesclick.errors import DataError

_PRODUCTS = (
    "headphones", "backpack", "kettle", "desk lamp", "keyboard", "tent", "blender", "camera",
    "monitor", "speaker", "suitcase", "toaster", "watch", "drill", "router", "bike light",
)  # fmt: skip
_WISHES = ("", "cheap", "best", "small", "black", "large", "durable", "portable", "white", "new")
_BRANDS = ("Alder", "Birch", "Cedar", "Hazel", "Larch", "Maple", "Rowan", "Willow")
# A category's word in a title, its effect on attraction and on satisfaction, and its usual price.
_CATEGORIES = {
    "standard": ("{}", 0.15, 0.0, 60.0),
    "premium": ("{} pro", 0.45, 0.4, 110.0),
    "refurbished": ("{} refurbished", -0.15, -0.2, 45.0),
    "accessory": ("{} spare parts", -0.6, -0.6, 25.0),
}
# A device's share of visits, and its effect on going on down the page.
_DEVICES = {"desktop": (0.45, 0.4), "phone": (0.45, -0.35), "tablet": (0.1, 0.0)}
_CANDIDATES, _SHOWN = 14, 10
_FIRST_DAY, _WEEKS, _SEARCHES_AGAIN = np.datetime64("2026-01-05T00:00:00"), 5000, 0.5
_GRADE_EDGES = (0.02, 0.06, 0.15, 0.3)


def example_log(pages: int = 20_000, seed: int = 0, *, visitors: bool = False) -> ClickLog:
    """A simulated log of a shop's search: 160 queries, ten results a page.

    Users read down the page as in the DBN, and a noisy ranker moves documents between ranks.
    Four features matter. On a phone (`device`), users give up sooner, and in the evening (`hour`)
    they click more. `category` moves attraction and satisfaction, and a high `price` deters.

    Parameters
    ----------
    seed
        Draws the visits. The shop stays the same, so another seed is another log of that shop.
    visitors
        Add the columns `user`, `session` and `time`. The pages and their clicks stay the same.
        The log spans a week, and the next seed's log the week after.
    """
    if not isinstance(pages, int | np.integer) or pages < 1:
        raise DataError(f"pages must be a whole number, 1 or more, not {pages!r}.")
    shop, rng = _shop(), np.random.default_rng(seed)
    popularity = 1 / np.arange(3, len(shop) // _CANDIDATES + 3)
    query = rng.choice(len(popularity), pages, p=popularity / popularity.sum())
    ranker = shop["ranker"].to_numpy().reshape(-1, _CANDIDATES)[query]
    order = np.argsort(-ranker - 0.6 * rng.standard_normal(ranker.shape))[:, :_SHOWN]
    shown = query[:, None] * _CANDIDATES + order

    shares, patience = np.array(list(_DEVICES.values())).T
    device, hour = rng.choice(len(shares), pages, p=shares), rng.integers(24, size=pages)
    evening = 0.25 * np.cos((hour - 21) * np.pi / 12)
    attract = ndtr(shop["attraction"].to_numpy()[shown] + evening[:, None])
    go_on = ndtr(1.25 + patience[device])[:, None]
    after_click = go_on * ndtr(-shop["satisfaction"].to_numpy()[shown])
    chances = (torch.from_numpy(x) for x in (attract, after_click, go_on, np.ones(shown.shape)))
    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    clicks = Chain(*chances).visit(generator=generator).clicked.numpy()

    results = shop[["query", "doc", "category", "price"]].take(shown.ravel())
    visits = _visits(device, hour, seed, rng) if visitors else {}
    return ClickLog(
        results.assign(
            page=np.arange(pages).repeat(_SHOWN),
            rank=np.tile(np.arange(1, _SHOWN + 1), pages),
            click=clicks.ravel(),
            device=pd.Categorical.from_codes(device.repeat(_SHOWN), list(_DEVICES)),
            hour=hour.repeat(_SHOWN),
            **{name: values.repeat(_SHOWN) for name, values in visits.items()},
        )
    )


def _visits(
    device: np.ndarray, hour: np.ndarray, seed: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Each page's user, session and time. A session lies in one hour, and a user has one device."""
    pages = len(hour)
    hours = 24 * (7 * (seed % _WEEKS) + np.arange(pages) * 7 // pages) + hour
    order = np.lexsort((device, hours))
    begins = rng.random(pages) > _SEARCHES_AGAIN
    begins[run_starts((hours * len(_DEVICES) + device)[order])] = True
    session, seconds = np.empty((2, pages), int)
    session[order] = begins.cumsum() - 1
    minutes = np.arange(pages) - np.flatnonzero(begins)[session[order]]
    seconds[order] = (rng.integers(3000, size=pages)[session[order]] + 60 * minutes).clip(max=3599)
    person = rng.integers(pages // 10 + 1, size=pages)[session]
    return {
        "user": person * len(_DEVICES) + device,
        "session": session,
        "time": _FIRST_DAY + 3600 * hours + seconds,
    }


def example_labels() -> pd.DataFrame:
    """The truth behind `example_log`, a row for each query and document.

    Returns
    -------
    The columns `query, doc, attractiveness, satisfaction, relevance, grade`. Attractiveness is the
    mean over the day, relevance is the product of the two chances, and grades cut it into 0 to 4.
    """
    shop, evening = _shop(), 0.25 * np.cos(np.arange(24) * np.pi / 12)
    attract = ndtr(shop["attraction"].to_numpy()[:, None] + evening).mean(1)
    satisfy = ndtr(shop["satisfaction"].to_numpy())
    return (shop[["query", "doc"]].astype(str)).assign(
        attractiveness=attract,
        satisfaction=satisfy,
        relevance=attract * satisfy,
        grade=np.digitize(attract * satisfy, _GRADE_EDGES),
    )


def example_titles() -> pd.DataFrame:
    """The shop's catalogue: the columns `doc` and `title`."""
    docs = _shop()["doc"].astype(str).drop_duplicates().reset_index(drop=True)
    return pd.DataFrame({"doc": docs, "title": docs.str.replace("-", " ")})


def example_scores(noise: float = 0.3) -> pd.DataFrame:
    """A new ranker's `query, doc, score`: true attraction plus noise. The logged one has 0.7."""
    shop = _shop()
    score = shop["attraction"] + noise * np.random.default_rng(2011).standard_normal(len(shop))
    return shop[["query", "doc"]].astype(str).assign(score=score)


@cache
def _shop() -> pd.DataFrame:
    """Each query's candidates, the most popular query first, with their scores before the link."""
    rng = np.random.default_rng(2010)
    catalogue = pd.DataFrame(
        [
            (f"{brand} {title.format(thing)}".replace(" ", "-"), category, *numbers)
            for thing, brand, (category, (title, *numbers)) in product(
                _PRODUCTS, _BRANDS, _CATEGORIES.items()
            )
        ],
        columns=["doc", "category", "attraction", "satisfaction", "price"],
    )
    catalogue["price"] = (catalogue["price"] * rng.lognormal(0, 0.4, len(catalogue))).round() - 0.01
    stock = len(catalogue) // len(_PRODUCTS)
    queries = [f"{wish} {thing}".strip() for wish, thing in product(_WISHES, _PRODUCTS)]
    picks = [
        i % len(_PRODUCTS) * stock + rng.choice(stock, _CANDIDATES, replace=False)
        for i in range(len(queries))
    ]
    shop = catalogue.take(np.concatenate(picks)).reset_index(drop=True)
    shop["query"] = np.repeat(queries, _CANDIDATES)
    ease = rng.normal(0, 0.2, len(queries)).repeat(_CANDIDATES)
    fit, surprise, whim = rng.standard_normal((3, len(shop)))
    shop["attraction"] += -0.4 - 0.005 * shop["price"] + ease + 0.45 * fit
    shop["satisfaction"] += 0.15 * fit + 0.45 * surprise
    shop["ranker"] = shop["attraction"] + 0.7 * whim
    return shop.astype(dict.fromkeys(["query", "doc", "category"], "category"))

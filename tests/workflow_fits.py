"""A few small fits of the example log, made once for all the tests of the workflow."""

from functools import cache

import numpy as np
import pandas as pd

import bayesclick as bc

MODELS = {
    "pbm": bc.PBM(),
    "ubm": bc.UBM(),
    "cascade": bc.Cascade(),
    "dcm": bc.DCM(),
    "ccm": bc.CCM(),
    "sdbn": bc.SDBN(),
    "dbn": bc.DBN(),
    "gcm": bc.GCM(user="device", doc=["category", "price"]),
}


@cache
def split():
    return bc.example_log(3000).split(0.2)


@cache
def fitted(name):
    return MODELS[name].fit(split()[0], progress=False)


def repeated(frame, times):
    """The same pages again and again, under new ids."""
    pages = pd.factorize(frame["page"])[0]
    copies = frame.iloc[np.tile(np.arange(len(frame)), times)].reset_index(drop=True)
    return copies.assign(page=np.add.outer(np.arange(times) * (pages.max() + 1), pages).ravel())


def untidy(pages=6, seed=0):
    """Ragged pages with gaps, in no order, with a query, documents and a device never seen."""
    frame = split()[1].take(slice(pages)).to_pandas()
    frame = frame.astype(dict.fromkeys(["query", "doc", "device"], str))
    frame.loc[frame["page"] == frame["page"].iloc[0], ["query", "device"]] = "new", "fridge"
    frame.loc[frame.index % 13 == 1, "doc"] += " 2"
    return frame.sample(frac=0.7, random_state=seed).reset_index(drop=True)


def assert_rates(clicks, chances, visits):
    """Mean clicks lie within 4.5 binomial standard errors of their chances."""
    error = np.sqrt((chances * (1 - chances) + 1 / visits) / visits)
    assert np.abs((clicks - chances) / error).max() < 4.5

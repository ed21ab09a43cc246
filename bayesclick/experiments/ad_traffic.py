"""Simulated ad impressions whose true click rates are known."""

import numpy as np
import pandas as pd
from scipy.special import expit


def traffic(
    count: int, interaction: float = 0.0, noise: float = 0.0, ads: int = 2000, seed: int = 0
) -> tuple[pd.DataFrame, np.ndarray]:
    """Rows with Zipf-distributed ads, and their true click rates."""
    rng, often = np.random.default_rng(seed), 1 / np.arange(1, ads + 1)
    ad, site = rng.choice(ads, count, p=often / often.sum()), rng.integers(20, size=count)
    logit = -2 + rng.normal(0, 0.7, ads)[ad] + rng.normal(0, 0.5, 20)[site]
    logit += interaction * (rng.normal(size=(ads, 2))[ad] * rng.normal(size=(20, 2))[site]).sum(1)
    truth = expit(logit + noise * rng.normal(size=(ads, 20))[ad, site])
    return pd.DataFrame({"ad": ad, "site": site, "click": rng.random(count) < truth}), truth

"""Simulating clicks on rankings."""

import numpy as np
import torch

from bayesclick.data.log import ClickLog
from bayesclick.inference.fit import Fit
from bayesclick.results.prediction import distributions, scene_of


def simulate(fit: Fit, rankings: ClickLog, seed: int) -> ClickLog:
    scene, clicks = scene_of(fit, rankings, logged=False), np.empty(len(rankings.rank), bool)
    generator = torch.Generator().manual_seed(seed)
    for pages, page in distributions(fit, scene, scene.means, torch.float32):
        pages.unpad(page.visit(generator=generator).clicked, clicks)
    return rankings.with_clicks(clicks)

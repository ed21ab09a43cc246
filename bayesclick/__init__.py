"""Bayesian click models: relevance from biased clicks, with honest intervals."""

import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bayesclick import plots as plots
    from bayesclick.data.log import ClickLog as ClickLog
    from bayesclick.data.readers.source import read_log as read_log
    from bayesclick.data.readers.source import scan_log as scan_log
    from bayesclick.errors import DataError as DataError
    from bayesclick.example import example_labels as example_labels
    from bayesclick.example import example_log as example_log
    from bayesclick.models import *  # noqa: F403
    from bayesclick.nn import CL4CTR as CL4CTR
    from bayesclick.results.evaluate.comparison import compare as compare
    from bayesclick.results.posterior import Posterior as Posterior
    from bayesclick.results.simulate.simulator import Simulator as Simulator

__version__ = "0.1.0"

# Pyro imports this, and in a notebook it warns of a missing widget that we never show.
if "IPython" in sys.modules:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        import_module("tqdm.auto")

# Imported on first use, so that the command line and the readers start without torch.
_HOMES = {
    "example": ["example_labels", "example_log"],
    "data.log": ["ClickLog"],
    "data.readers.source": ["read_log", "scan_log"],
    "errors": ["DataError"],
    "models": [
        "CCM",
        "CRF",
        "CTR",
        "MF",
        "DBN",
        "DCM",
        "GCM",
        "PBM",
        "SDBN",
        "UBM",
        "Unified",
        "Cascade",
        "ClickModel",
        "load",
    ],
    "results.evaluate.comparison": ["compare"],
    "results.simulate.simulator": ["Simulator"],
    "nn": ["CL4CTR"],
    "results.posterior": ["Posterior"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module(f"{__name__}.plots")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

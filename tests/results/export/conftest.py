import sys
from types import SimpleNamespace

import pytest

import bayesclick.results.export.judgments  # noqa: F401


@pytest.fixture(autouse=True)
def _relevance_given_outright(monkeypatch):
    """Let a namespace with a `relevance` function stand in for a fit."""
    module = sys.modules["bayesclick.results.export.judgments"]
    real = module.relevance_table

    def table(fit, level):
        return fit.relevance(level) if isinstance(fit, SimpleNamespace) else real(fit, level)

    monkeypatch.setattr(module, "relevance_table", table)

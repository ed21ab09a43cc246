"""Posteriors saved by every format version still open, predict the same, and update."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesclick as bc
from bayesclick.results.storage import FORMAT_VERSION

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.bayesclick")), ids=lambda path: path.stem)
def test_a_saved_posterior_opens(path):
    expected = json.loads(path.with_name("predictions.json").read_text())[path.stem]
    post, table = bc.load(path), pd.read_csv(path.with_name(f"{expected['table']}.csv"))
    np.testing.assert_allclose(post.predict(table)[:8], expected["first"], rtol=1e-5, atol=1e-9)
    assert post.update(table, progress=False).state.pages == 2 * post.state.pages


def test_every_version_has_its_files():
    assert all((HERE / f"version-{n + 1}").is_dir() for n in range(FORMAT_VERSION))

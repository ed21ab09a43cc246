import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from oracle import CLICK_MODELS, known
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import bayesclick as bc


@pytest.fixture(scope="module")
def log():
    log = known("DBN", 200, queries=4, length=4)[0]
    return log.assign(doc="№" + log["doc"].astype(str), price=log["doc"] / 3, hour=log["page"] % 2)


@pytest.fixture
def saved(log, tmp_path):
    bc.PBM().fit(log).save(tmp_path / "post.bayesclick")
    return tmp_path / "post.bayesclick"


@pytest.mark.parametrize(
    "model",
    [
        *(getattr(bc, name)() for name in CLICK_MODELS),
        bc.GCM(user="hour", doc=["price", "doc"], last_click=False),
        bc.DBN(gamma=0.9, priors={"satisfaction": (0.1, 2)}, usual_rank=False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("discount", [1, 0.9])
def test_a_loaded_posterior_answers_and_updates_the_same(model, discount, log, tmp_path):
    post = model.fit(log[:400])
    post.save(tmp_path / "post")
    loaded = bc.load(tmp_path / "post")
    assert loaded.model == model and repr(loaded) == repr(post)
    updated = (each.update(log[400:], discount=discount) for each in (post, loaded))
    for ours, theirs in ((post, loaded), updated):
        pd.testing.assert_frame_equal(ours.relevance(), theirs.relevance())
        np.testing.assert_allclose(ours.predict(log), theirs.predict(log))


def test_every_cut_or_altered_file_is_refused_by_name_or_loads_the_same(saved, log):
    whole, rng = saved.read_bytes(), np.random.default_rng(int(os.environ.get("FUZZ_SEED", 0)))
    expected, header = bc.load(saved).predict(log), int.from_bytes(whole[:8], "little")
    for trial in range(int(os.environ.get("FUZZ_TRIALS", 400))):
        damaged, place = bytearray(whole), rng.integers(header if trial % 2 else len(whole))
        damaged[place] ^= 1 << rng.integers(8)
        saved.write_bytes(damaged if trial % 5 else whole[:place])
        try:
            loaded = bc.load(saved)
        except bc.DataError as error:
            assert saved.name in str(error)
        else:  # the damage fell on padding
            np.testing.assert_array_equal(loaded.predict(log), expected)


def test_a_newer_version_a_foreign_file_and_a_missing_one_are_named(saved):
    with safe_open(saved, "numpy") as file:
        header, arrays = file.metadata(), load_file(saved)
    assert json.loads(header["fit"])["model"]["kind"] == "PBM"
    save_file(arrays, saved, header | {"bayesclick": "99"})
    with pytest.raises(bc.DataError, match=r"post\.bayesclick has format version 99"):
        bc.load(saved)
    save_file(arrays, saved)
    with pytest.raises(bc.DataError, match="not a saved posterior"):
        bc.load(saved)
    with pytest.raises(bc.DataError, match="no file"):
        bc.load(saved.with_name("absent"))


def test_a_full_disk_leaves_the_earlier_file_whole(saved, log):
    before, post = saved.read_bytes(), bc.GCM().fit(log)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        for write in (post.save, lambda path: post.export(path, format="csv")):
            with pytest.raises(OSError):
                write(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_kill_while_writing_leaves_the_earlier_file_whole(saved):
    before = saved.read_bytes()
    code = (
        "import os, sys; from bayesclick.files import replacing\n"
        "with replacing(sys.argv[1]) as draft: draft.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, saved]).returncode == -signal.SIGKILL
    assert saved.read_bytes() == before

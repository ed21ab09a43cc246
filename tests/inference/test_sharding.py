"""Two processes on loopback, and checkpoints."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import known

import bayesclick as bc
from bayesclick.inference import stream


@pytest.fixture
def days(monkeypatch):
    monkeypatch.setattr(stream, "_POOLED_RESULTS", 1)
    monkeypatch.setattr(stream, "_REPLAY_RESULTS", 0)
    log = known("DBN", 9000)[0]
    log = log.assign(brand=log["doc"] % 7, hour=log["page"] % 3, doc=log["doc"] % 250)
    return [log[start : start + 18_000] for start in range(0, len(log), 18_000)]


def two_processes(*arguments, awaited=2):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("shard_worker.py"), *arguments]
    workers = [
        subprocess.Popen(
            command, env=os.environ | shared | {"RANK": rank}, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        return [
            (worker.communicate(timeout=240)[1], worker.returncode) for worker in workers[:awaited]
        ]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def test_two_processes_match_one_and_resume_after_a_kill(days, tmp_path):
    *train, test = days
    for i, day in enumerate(train):
        day.to_parquet(tmp_path / f"{i}.parquet")
    (message, status), _ = two_processes(tmp_path, "die")
    assert status and "lost contact with another process" in message
    assert bc.load(tmp_path / "checkpoint").state.pages == 3000

    for message, status in two_processes(tmp_path):
        assert status == 0, message
    shared = {path.stem: bc.load(path) for path in tmp_path.glob("*.bayesclick")}
    np.testing.assert_allclose(
        shared["resumed"].predict(test), shared["dbn"].predict(test), atol=1e-6
    )
    for name in ("gcm", "dbn", "pbm"):
        alone = shared[name].model.fit(train)
        scores = [post.score(test)["log_likelihood"] for post in (alone, shared[name])]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)
        sds = [post.relevance().set_index(["query", "doc"])["sd"] for post in (alone, shared[name])]
        assert (sds[0] / sds[1]).median() == pytest.approx(1, abs=0.02)
    expected = (
        shared["pbm"].update(train[0].query("query == 0").eval("page = -1 - page")).predict(test)
    )
    np.testing.assert_allclose(shared["lopsided"].predict(test), expected, atol=0.005)


def test_a_process_that_hangs_stops_the_other(days, tmp_path):
    days[0].to_parquet(tmp_path / "0.parquet")
    [(message, status)] = two_processes(tmp_path, "hang", awaited=1)
    assert status and "has not answered for 2 seconds" in message


def test_a_resumed_fit_is_the_uninterrupted_one(days, tmp_path):
    def interrupted():
        yield from days[:2]
        raise KeyboardInterrupt

    path = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        bc.UBM().fit(interrupted(), checkpoint=path)
    with pytest.raises(bc.DataError, match="not a checkpoint of this fit"):
        bc.UBM().fit(days[::-1], checkpoint=path)
    with pytest.raises(bc.DataError, match="was not fitted with"):
        bc.PBM().fit(days, checkpoint=path)
    for _ in range(2):  # the second time, nothing is left to do
        resumed = bc.UBM().fit(days, checkpoint=path)
        np.testing.assert_array_equal(resumed.predict(days[0]), bc.UBM().fit(days).predict(days[0]))

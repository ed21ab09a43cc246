"""One process of a distributed fit: python shard_worker.py FOLDER [die | hang]."""

import os
import sys
import time
from pathlib import Path

import pandas as pd
import torch.distributed as dist

import bayesclick as bc
from bayesclick.inference import stream, update

stream._POOLED_RESULTS, stream._REPLAY_RESULTS = 1, 0
folder, fate = Path(sys.argv[1]), sys.argv[2:] if os.environ["RANK"] == "1" else []


def chunks():
    for i, path in enumerate(sorted(folder.glob("*.parquet"))):
        if fate == ["die"] and i == 1:
            os.kill(os.getpid(), 9)
        if fate == ["hang"]:
            time.sleep(600)
        yield pd.read_parquet(path) if i else path


if "hang" in sys.argv:
    dist.init_process_group("gloo")  # with its own limit of half an hour
    os.environ["BAYESCLICK_TIMEOUT_SECONDS"] = "2"
models = {"gcm": bc.GCM(doc=["brand", "doc"], user="hour"), "dbn": bc.DBN(), "pbm": bc.PBM()}
post = models["dbn"].fit(chunks(), distributed=True, checkpoint=folder / "checkpoint")
results = {"resumed": post} | {k: m.fit(chunks(), distributed=True) for k, m in models.items()}
update._LARGE_PAGES = 1000
results["pbm"] = models["pbm"].fit(chunks(), distributed=True)
one_query = pd.read_parquet(folder / "0.parquet").query("query == 0").eval("page = -1 - page")
results["lopsided"] = results["pbm"].update(one_query, distributed=True)
if os.environ["RANK"] == "0":
    for name, post in results.items():
        post.save(folder / f"{name}.bayesclick")

"""One process of a distributed fit: python shard_worker.py FOLDER [die]."""

import os
import sys
from pathlib import Path

import pandas as pd

import bayesclick as bc
from bayesclick.inference import stream, update

stream._POOLED_RESULTS, stream._REPLAY_RESULTS = 1, 0
folder, dies = Path(sys.argv[1]), "die" in sys.argv and os.environ["RANK"] == "1"


def chunks():
    for i, path in enumerate(sorted(folder.glob("*.parquet"))):
        if dies and i == 1:
            os.kill(os.getpid(), 9)
        yield pd.read_parquet(path)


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

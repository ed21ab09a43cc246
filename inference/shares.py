"""One process of a distributed fit, which counts its own work. `scale.py shards` runs it.

torchrun --standalone --nproc-per-node 2 inference/shares.py MODEL FOLDER TEST
"""

import json
import os
import sys
import time
from collections import Counter

import numpy as np
import pyarrow.parquet
from processes import peak_mib

import bayesclick as bc
from bayesclick.inference import collective, sharding, stream

counts, meetings = Counter(), []


def before(owner, name, note):
    """Call `note` with the arguments of every call of `owner.name`."""
    original = getattr(owner, name)

    def noting(*arguments):
        note(*arguments)
        return original(*arguments)

    setattr(owner, name, noting)


def count_work():
    batches = pyarrow.parquet.ParquetFile.iter_batches

    def decoding(*arguments, **options):
        for batch in batches(*arguments, **options):
            counts["decoded"] += batch.num_rows * batch.num_columns
            yield batch

    def fitting(guide, model, rows, *_):
        counts["fitted"] += int(rows.starts[-1])
        counts["pairs"] = max(counts["pairs"], len(guide.settled), len(rows.keys))

    pyarrow.parquet.ParquetFile.iter_batches = decoding
    before(stream, "_encoded", lambda fit, log: counts.update(encoded=len(log.rank)))
    before(sharding, "update", fitting)
    for name in ("all_reduce", "all_to_all"):
        before(collective.ProcessCollective, name, lambda *_: meetings.append(time.process_time()))


def main(name, folder, test):
    distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    model = getattr(bc, name)()
    team = collective.ProcessCollective() if distributed else collective.Collective()
    model.fit(bc.example_log(20), passes=1, progress=False)  # loads all that is loaded late
    count_work()
    team.all_gather(None)
    meetings[:], idle, began = [time.process_time()], peak_mib(), time.perf_counter()
    post = model.fit(folder, distributed=distributed, progress=False)
    seconds, steps = time.perf_counter() - began, np.diff([*meetings, time.process_time()])
    own = dict(counts, cpu=steps.sum(), mib=peak_mib() - idle)
    everyones = team.all_gather((own, steps))
    if not team.rank:
        most = {key: max(each[key] for each, _ in everyones) for key in own}
        # With a core each, all wait for the slowest at every meeting.
        path = np.max([steps for _, steps in everyones], 0).sum()
        score = post.score(test)["log_likelihood"]
        print("\n" + json.dumps(most | {"seconds": seconds, "path": path, "score": score}))


if __name__ == "__main__":
    main(*sys.argv[1:])

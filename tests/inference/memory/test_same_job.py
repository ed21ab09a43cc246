"""A checkpoint, or another process, must have had the very same job."""

import numpy as np
import pytest

import bayesclick as bc
from bayesclick.inference.memory.same_job import in_step
from bayesclick.inference.threads import in_threads

LOG = bc.example_log(150).to_pandas().astype({"doc": str})
LOG = LOG.assign(satisfied=LOG["click"] * (LOG.index % 2), tags=[["a"]] * len(LOG))
OTHERS = {
    "satisfied": LOG.assign(satisfied=LOG["click"] - LOG["satisfied"]),
    "feature": LOG.assign(price=-LOG["price"]),
    "documents": LOG.assign(doc="new-" + LOG["doc"]),
    "pages": LOG.assign(page=LOG["page"] + 1000),
    "order": LOG.sort_values(["page", "rank"], ascending=[False, True]),
}


def test_a_checkpoint_of_another_log_is_refused(tmp_path):
    options = {"checkpoint": tmp_path / "checkpoint", "passes": 2}
    model = bc.GCM(doc="price")
    post = model.fit(LOG, **options)
    np.testing.assert_array_equal(model.fit(LOG.copy(), **options).predict(LOG), post.predict(LOG))
    for other in OTHERS.values():
        with pytest.raises(bc.DataError, match="not a checkpoint of this fit"):
            model.fit(other, **options)


def test_a_checkpoint_of_another_posterior_is_refused(tmp_path):
    day, checkpoint = bc.example_log(50, seed=2), tmp_path / "checkpoint"
    post, other = bc.PBM().fit(LOG), bc.PBM().fit(LOG.assign(click=LOG["satisfied"]))
    post.save(tmp_path / "post")
    first = post.update(day, checkpoint=checkpoint)
    resumed = bc.load(tmp_path / "post").update(day, checkpoint=checkpoint)
    np.testing.assert_array_equal(resumed.predict(day), first.predict(day))
    with pytest.raises(bc.DataError, match="the posterior"):
        other.update(day, checkpoint=checkpoint)


@pytest.mark.parametrize("second", [*([other] for other in OTHERS.values()), [], [LOG, LOG]])
def test_workers_with_different_logs_all_stop(second):
    def work(collective):
        logs = map(bc.ClickLog, second if collective.rank else [LOG])
        with pytest.raises(bc.DataError, match="different logs"):
            list(in_step(logs, "job", collective))
        return True

    assert in_threads(work, 2) == [True, True]

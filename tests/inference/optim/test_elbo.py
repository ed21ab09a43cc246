"""The optimiser's ELBO against Pyro's own, for the same program and the same guide."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from oracle import known
from pyro.infer import Trace_ELBO
from scipy import sparse

import bayesclick as bc
from bayesclick.data.encoder import Encoder
from bayesclick.inference.guide.sites import Curvature, GaussianSites
from bayesclick.inference.guide.variables import Variables
from bayesclick.inference.likelihood import LIKELIHOODS
from bayesclick.inference.optim.elbo import ELBO, Parameters

QUERY_SD, PAIR_SD = 0.4, 0.6


def with_fixed_scales(name):
    """A local predictor's bias is held at 0, since our ELBO leaves out its small variance."""
    priors = {}
    for predictor in getattr(bc, name)().predictors():
        scales = {"bias": (0.0, 1e-3), "query": QUERY_SD, "pair": PAIR_SD}
        priors |= {f"{predictor.name}.{k}": v for k, v in scales.items() if predictor.local}
    return getattr(bc, name)(usual_rank=False, priors=priors)


def pyro_guide(variables, parameters, query_of_pair):
    """The same Gaussian, by dense algebra, in the program's units of prior scale."""
    totals, shared = variables.split(parameters.mean)
    queries, pairs = query_of_pair.max() + 1, len(query_of_pair)
    to_total = np.c_[QUERY_SD * np.eye(queries)[query_of_pair], PAIR_SD * np.eye(pairs)]

    def guide(_):
        for k, predictor in enumerate(variables.local_predictors):
            mean = torch.tensor(np.linalg.pinv(to_total) @ totals[k])
            precision = (to_total.T * parameters.local_precision[k]) @ to_total
            precision = torch.tensor(precision + np.eye(queries + pairs))
            joint = dist.MultivariateNormal(mean, precision_matrix=precision)
            both = pyro.sample(predictor.name, joint, infer={"is_auxiliary": True})
            for term, values in zip(
                ("query", "pair"), both.split([queries, pairs], -1), strict=True
            ):
                pyro.sample(f"{predictor.name}.{term}", dist.Delta(values, event_dim=1))
        for table, term in variables.weights.terms.items():
            members = variables.weights.members(table)
            mean = torch.tensor((shared[members] - term.mean) / term.scale)
            sd = torch.tensor(1 + parameters.shared_precision[members] * term.scale**2) ** -0.5
            pyro.sample(table, dist.Normal(mean, sd).to_event(1))

    return guide


@pytest.mark.parametrize("name", ["PBM", "DBN"])
def test_our_elbo_equals_pyros(name):
    model, log = with_fixed_scales(name), known(name, 300, queries=12, length=4)[0]
    guide = model.fit(log).state.guide
    rows, pairs, size = model.encode(Encoder(), bc.ClickLog(log))[1], guide.settled, len(guide.mean)
    variables, rng = Variables(guide.predictors, guide.weights, pairs), np.random.default_rng(0)
    local = pairs.local_precision + 1
    mean = np.r_[rng.normal(-0.3, 0.4, local.size), guide.mean]
    precisions = {k: v for k, v in guide.precisions.items() if "." in k}
    parameters = Parameters(mean, local, np.full(size, 30.0), precisions)
    blank = (sparse.csr_array((len(pairs), size)),) * len(local)
    no_sites = GaussianSites(0 * mean, Curvature(0 * local, blank, sparse.csr_array((size, size))))

    # The signs of the quadrature are random, so both sides are means over many draws.
    likelihoods = (
        LIKELIHOODS[model.coupling](model, rows, variables, rng, torch.device("cpu"))
        for _ in range(60)
    )
    ours = np.mean([ELBO(each, no_sites)(parameters)[0] for each in likelihoods])
    estimator = Trace_ELBO(num_particles=1500, vectorize_particles=True, max_plate_nesting=1)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        q = pyro_guide(variables, parameters, rows.by_pair["query"])
        theirs = -estimator.loss(model, q, model.pages(log, torch.float64))
    assert ours == pytest.approx(theirs, abs=2.0)

"""Every model with `device="cuda"`: on a GPU if there is one, and else under CUDA's rules alone."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from simulated_cuda import simulated_cuda

import bayesclick as bc
from bayesclick.inference import stream, train
from bayesclick.inference.components import network
from bayesclick.inference.options import RunOptions
from bayesclick.nn import BACKBONES

REAL = torch.cuda.is_available()
LOG = bc.example_log(3000 if REAL else 60, visitors=True).to_pandas()
LOG = LOG[LOG["rank"] <= (10 if REAL else 4)].eval("satisfied = click * (page % 2)")
LOG = LOG.assign(ctr=0.4 / LOG["rank"])
CELLS = LOG.groupby(["query", "doc"], observed=True, as_index=False).agg(
    position=("rank", "min"), impressions=("rank", "size"), clicks=("click", "sum")
)
ADS = CELLS.rename(columns={"query": "keyword", "doc": "ad"}).eval("ctr = clicks / impressions")
ROWS = LOG[["category", "device", "price", "click"]]
SMALL = {"fields": ["category", "price"], "options": {"dim": 2}}


class OwnBackbone(torch.nn.Module):
    def __init__(self, sizes, numeric, generator):
        super().__init__()
        self.table, self.drop = torch.nn.Embedding(sizes[0], 1), torch.nn.Dropout(0.1)

    def forward(self, codes, numbers):
        return self.drop(self.table(codes[:, 0]))[:, 0]


CLASSIC = ("PBM", "UBM", "Cascade", "DCM", "CCM", "SDBN", "DBN")
CASES = {name: (getattr(bc, name)(), LOG) for name in CLASSIC}
CASES |= {
    "GCM": (bc.GCM(user="device", doc=["category", "price"]), LOG),
    "Unified": (bc.Unified(doc="price", layout="device"), LOG),
    "Unified on totals": (bc.Unified(), CELLS),
    "factors": (bc.PBM(factors=1), LOG),
    "backbone": (bc.UBM(backbone=bc.CTR("fm", **SMALL)), LOG),
    "CL4CTR": (bc.CTR("fm", contrastive=bc.CL4CTR(), **SMALL), ROWS),
    "own backbone": (bc.CTR(OwnBackbone, fields=["category"]), ROWS),
    "CRF similarity": (bc.CRF("similarity", features="category"), LOG.assign(text=LOG["doc"])),
}
CASES |= {f"CRF {k}": (bc.CRF(k, base="ctr"), LOG) for k in ("quadratic", "linear", "positional")}
CASES |= {f"MF {k}": (bc.MF(1, likelihood=k), ADS) for k in ("binomial", "gaussian", "ordinal")}
CASES |= {f"CTR {k}": (bc.CTR(k, fields=[*ROWS][:3]), ROWS) for k in BACKBONES}


@pytest.mark.parametrize("name", CASES)
def test_fit_update_and_predict(name, monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "_REPLAY_RESULTS", 0)
    monkeypatch.setattr(network, "_LEAST_BATCHES", network._LEAST_BATCHES if REAL else 1)
    model, table = CASES[name]
    half, options = len(table) // 40 * 20, {"passes": None if REAL else 2, "progress": False}

    def fitted(device):
        post = model.fit(table[:half], device=device, **options)
        return post.update(table[half:], device=device, **options)

    with nullcontext() if REAL else simulated_cuda() as gpu:
        post = fitted("cuda")
        predicted = post.predict(table)
        post.save(tmp_path / "post")
    own = model if name == "own backbone" else None
    assert np.isfinite(predicted).all() and (REAL or gpu.launches)
    np.testing.assert_allclose(
        bc.load(tmp_path / "post", model=own).predict(table), predicted, atol=1e-6
    )
    if REAL:  # a network's random numbers differ between devices
        allowed = 0.05 if post.state.guide.components else 0.005
        assert np.abs(fitted("cpu").predict(table) - predicted).mean() < allowed


@pytest.mark.skipif(REAL, reason="it checks the simulation")
def test_the_simulation_refuses_what_cuda_does():
    with simulated_cuda():
        there, here = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3)
        (there[torch.tensor([0, 1])] * here[0]).sum().backward()
        assert there.grad.device.type == "cuda" and there.grad.cpu().numpy().sum() == 2
        for wrong in (
            lambda: there + here,
            lambda: here[there.long()],
            lambda: there.gather(0, here.long()),
            lambda: there.grad.numpy(),
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                wrong()


def test_each_process_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "6")
    devices = [train._device(RunOptions(device=x, distributed=True)) for x in ("cuda", "cuda:1")]
    assert [device.index for device in devices] == [2, 1]

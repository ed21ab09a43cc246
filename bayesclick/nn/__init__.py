"""Torch modules: field embeddings, CTR backbones, and CL4CTR's losses."""

from bayesclick.nn.backbones import (
    BACKBONES,
    FM,
    IPNN,
    LR,
    AutoInt,
    DCNv2,
    DeepFM,
    FiBiNet,
    FmFM,
    FwFM,
    XDeepFM,
)
from bayesclick.nn.cl4ctr import CL4CTR, CL4CTRLoss
from bayesclick.nn.embeddings import FieldEmbeddings, grow

__all__ = [
    "BACKBONES",
    "CL4CTR",
    "FM",
    "IPNN",
    "LR",
    "AutoInt",
    "CL4CTRLoss",
    "DCNv2",
    "DeepFM",
    "FiBiNet",
    "FieldEmbeddings",
    "FmFM",
    "FwFM",
    "XDeepFM",
    "grow",
]

"""Deterministic torch modules: field embeddings, CTR backbones, and CL4CTR's losses."""

from bayesclick.nn.backbones import BACKBONES, FM, LR, DCNv2, DeepFM, FwFM
from bayesclick.nn.cl4ctr import CL4CTR, CL4CTRLoss
from bayesclick.nn.embeddings import FieldEmbeddings, grow

__all__ = [
    "BACKBONES",
    "CL4CTR",
    "FM",
    "LR",
    "CL4CTRLoss",
    "DCNv2",
    "DeepFM",
    "FieldEmbeddings",
    "FwFM",
    "grow",
]

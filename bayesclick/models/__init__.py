"""The models: one short Pyro program a file."""

from bayesclick.models.base import load
from bayesclick.models.cascade import Cascade
from bayesclick.models.ccm import CCM
from bayesclick.models.click_model import ClickModel
from bayesclick.models.crf import CRF
from bayesclick.models.ctr import CTR
from bayesclick.models.dbn import DBN, SDBN
from bayesclick.models.dcm import DCM
from bayesclick.models.gcm import GCM
from bayesclick.models.mf import MF
from bayesclick.models.pbm import PBM
from bayesclick.models.ubm import UBM
from bayesclick.models.unified import Unified

__all__ = [
    "CCM",
    "CRF",
    "CTR",
    "DBN",
    "DCM",
    "GCM",
    "MF",
    "PBM",
    "SDBN",
    "UBM",
    "Cascade",
    "ClickModel",
    "Unified",
    "load",
]

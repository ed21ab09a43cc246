"""The models: one short Pyro program a file."""

from bayesclick.models.base import ClickModel, load
from bayesclick.models.cascade import Cascade
from bayesclick.models.ccm import CCM
from bayesclick.models.dbn import DBN, SDBN
from bayesclick.models.dcm import DCM
from bayesclick.models.gcm import GCM
from bayesclick.models.pbm import PBM
from bayesclick.models.ubm import UBM

__all__ = ["CCM", "DBN", "DCM", "GCM", "PBM", "SDBN", "UBM", "Cascade", "ClickModel", "load"]

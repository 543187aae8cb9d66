"""The operators of ``torch.ops.tenon``."""

from tenon._ops import at_sites, deform, distance, sample, sites, sparse

__all__ = ["at_sites", "deform", "distance", "sample", "sites", "sparse"]

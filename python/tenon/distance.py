"""Exact distances, nearest neighbours and descriptor matching.

``metric`` is "minkowski" (the p-norm), "euclidean", "sqeuclidean", "cosine", or "hamming" for uint8 rows of bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tenon import _transforms
from tenon._host import is_compiling, under_transforms
from tenon._ops import distance as ops

_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0], *, metric: str = "minkowski"
) -> Tensor:
    """``torch.cdist``, accurate in every ``compute_mode``. Under autocast, half types are widened to float32."""
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode is '{compute_mode}'; it must be one of {_COMPUTE_MODES}")
    if not is_compiling() and under_transforms():
        return _transforms.cdist(x1, x2, float(p), metric)
    return ops.cdist(x1, x2, float(p), metric)


class Neighbors(NamedTuple):
    distances: Tensor
    indices: Tensor


def knn(
    queries: Tensor,
    points: Tensor,
    k: int,
    p: float = 2.0,
    *,
    metric: str = "minkowski",
    query_count: Tensor | None = None,
    point_count: Tensor | None = None,
) -> Neighbors:
    """Each query's ``k`` nearest points as [..., P, k]: nearest first, ties to the lower index.

    A missing neighbour has index -1 and an infinite distance. A count is one integer on the rows' device, or
    one for each batch entry. The distances have a gradient.
    """
    return Neighbors(*ops.knn(queries, points, k, float(p), metric, query_count, point_count))


class Matches(NamedTuple):
    matches: Tensor
    """[P]: the row of ``b`` that each row of ``a`` matches, or -1."""
    distances: Tensor
    """[P, 2]: of the best and second best, whether or not they passed."""
    indices: Tensor

    def pairs(self) -> Tensor:
        """[matches, 2]: the rows of ``a`` and ``b``. It waits for the GPU."""
        rows = (self.matches >= 0).nonzero()
        return torch.cat([rows, self.matches[rows]], 1)


def match(
    a: Tensor,
    b: Tensor,
    *,
    metric: str | None = None,
    p: float = 2.0,
    ratio: float | None = None,
    mutual: bool = False,
    max_distance: float | None = None,
    window: tuple[Tensor, Tensor, float] | None = None,
    count_a: Tensor | None = None,
    count_b: Tensor | None = None,
) -> Matches:
    """Matches each descriptor of ``a`` [P, M] to its nearest in ``b`` [R, M], if that passes the tests asked for.

    The default metric is Hamming for uint8 and otherwise the p-norm. ``window`` is the predicted positions [P, 2] of
    ``a``'s keypoints, the positions [R, 2] of ``b``'s, and how far apart a candidate pair may be on each axis.
    """
    if ratio is not None and not ratio > 0:
        raise ValueError(f"ratio is {ratio}; it must be positive, or None for no ratio test")
    metric = metric or ("hamming" if a.dtype == torch.uint8 else "minkowski")
    tests = ratio or 0.0, mutual, max_distance, *(window or (None, None, 0.0))
    return Matches(*ops.match(a, b, float(p), metric, *tests, count_a, count_b))

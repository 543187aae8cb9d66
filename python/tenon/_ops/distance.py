"""Distances, nearest neighbours and matching."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tenon._autograd import Optional, cast_to, differentiable, needs_gradient, region_type, without_gradient
from tenon._dispatch import gradients_like, kernel, operator, sizes
from tenon._host import any_autocast
from tenon._native import bind, constants
from tenon.errors import Error

_CDIST, _CDIST_BACKWARD = bind("distance_cdist_forward"), bind("distance_cdist_backward")
_KNN, _MATCH = bind("distance_knn"), bind("distance_match")
_METRICS: dict[str, int] = {
    "minkowski": constants.DISTANCE_MINKOWSKI,
    "euclidean": constants.DISTANCE_MINKOWSKI,
    "sqeuclidean": constants.DISTANCE_SQUARED_EUCLIDEAN,
    "cosine": constants.DISTANCE_COSINE,
    "hamming": constants.DISTANCE_HAMMING,
}


def metric_code(name: str, p: float) -> int:
    if p != 2 and name != "minkowski":
        raise Error(f"p is {p:g}, but only the minkowski metric takes one, not {name}")
    if name not in _METRICS:
        raise Error(f"metric is '{name}'; it must be minkowski, euclidean, sqeuclidean, cosine or hamming")
    return _METRICS[name]


def _paired(a: Tensor, b: Tensor, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    """[broadcast leading sizes..., rows of a, columns]. Whatever does not fit is left for the library to name."""
    leading = [y if x == 1 else x for x, y in zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)]
    dtype = dtype or (torch.float32 if a.dtype == torch.uint8 else a.dtype)
    return a.new_empty((*leading[::-1], *a.shape[-2:-1], columns), dtype=dtype)


def _matrix(x1: Tensor, x2: Tensor, _kind: int, _p: float, wide: bool) -> Tensor:
    return _paired(
        x1, x2, x2.shape[-2] if x2.dim() > 1 else 0, torch.promote_types(x1.dtype, torch.float32) if wide else None
    )


@kernel("_cdist(Tensor x1, Tensor x2, int kind, float p, bool wide) -> Tensor", _matrix)
def cdist_forward(x1: Tensor, x2: Tensor, kind: int, p: float, wide: bool) -> Tensor:
    output = _matrix(x1, x2, kind, p, wide)
    _CDIST(x1.get_device(), x1=x1, x2=x2, output=output, metric=kind, p=p)
    return output


@kernel(
    "_cdist_backward(Tensor grad, Tensor x1, Tensor x2, Tensor distances, int kind, float p, bool[2] wanted) -> "
    "(Tensor, Tensor)",
    lambda _, x1, x2, *rest: gradients_like(rest[-1], x1, x2),
)
def cdist_backward(
    grad: Tensor, x1: Tensor, x2: Tensor, distances: Tensor, kind: int, p: float, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    first, second = gradients_like(wanted, x1, x2)
    _CDIST_BACKWARD(
        x1.get_device(),
        x1=x1,
        x2=x2,
        distances=distances,
        grad_distances=grad,
        grad_x1=first,
        grad_x2=second,
        metric=kind,
        p=p,
    )
    return first, second


def under_autocast(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    return (cast_to(torch.float32, x1), cast_to(torch.float32, x2)) if any_autocast() and region_type(x1) else (x1, x2)


@operator('cdist(Tensor x1, Tensor x2, float p=2., str metric="minkowski") -> Tensor')
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, metric: str = "minkowski") -> Tensor:
    kind = metric_code(metric, p)
    x1, x2 = under_autocast(x1, x2)
    if not needs_gradient(x1, x2):
        return cdist_forward(x1, x2, kind, p, False)

    def rule(incoming: Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Optional]:
        return cdist_backward(incoming, saved[0], saved[1], saved[2], kind, p, wanted)

    distances = cdist_forward(x1, x2, kind, p, True)
    return differentiable("cdist", distances, (x1, x2), (x1, x2, distances), rule).to(x1.dtype)


def _neighbors(queries: Tensor, points: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    return _paired(queries, points, k), _paired(queries, points, k, torch.int64)


@kernel(
    "_knn(Tensor queries, Tensor points, int k, int kind, float p, Tensor? query_count, Tensor? point_count) -> "
    "(Tensor, Tensor)",
    _neighbors,
)
def _knn(
    queries: Tensor, points: Tensor, k: int, kind: int, p: float, query_count: Optional, point_count: Optional
) -> tuple[Tensor, Tensor]:
    distances, indices = _neighbors(queries, points, k)
    counts = {"query_count": query_count, "point_count": point_count}
    _KNN(
        queries.get_device(),
        queries=queries,
        points=points,
        distances=distances,
        indices=indices,
        metric=kind,
        p=p,
        **counts,
    )
    return distances, indices


@operator(
    'knn(Tensor queries, Tensor points, int k, float p=2., str metric="minkowski", Tensor? query_count=None, '
    "Tensor? point_count=None) -> (Tensor, Tensor)"
)
def knn(
    queries: Tensor,
    points: Tensor,
    k: int,
    p: float = 2.0,
    metric: str = "minkowski",
    query_count: Optional = None,
    point_count: Optional = None,
) -> tuple[Tensor, Tensor]:
    if k < 0:
        raise Error(f"knn: k is {k}; it must be 0 or more")
    kind = metric_code(metric, p)
    distances, indices = _knn(queries, points, k, kind, p, as_counts(query_count), as_counts(point_count))
    return _with_gradient(distances, indices, queries, points, kind, p), indices


def as_counts(counts: Optional) -> Optional:
    """Lengths are usually int64."""
    return counts.clamp(0, 2**31 - 1).int() if counts is not None and counts.dtype == torch.int64 else counts


def _with_gradient(distances: Tensor, indices: Tensor, queries: Tensor, points: Tensor, kind: int, p: float) -> Tensor:
    """That of the matrix between each query and its own neighbours. Rows that are missing or do not count are zeros."""
    if not needs_gradient(queries, points):
        return distances
    found, width = indices >= 0, points.shape[-1]
    padded = functional.pad(points, (0, 0, 1, 0)).expand(*indices.shape[:-2], -1, -1)
    rows = (indices + 1).flatten(-2).unsqueeze(-1)
    near = padded.gather(-2, rows.expand(*rows.shape[:-1], width)).view(*indices.shape, width)
    own = queries.where(found.any(-1, keepdim=True), 0).unsqueeze(-2)

    def rule(incoming: Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Optional]:
        own, near, lengths, found = saved
        lengths = cdist_forward(own, near, kind, p, True) if lengths.dtype.itemsize == 2 else lengths.unsqueeze(-2)
        incoming = incoming.where(found, 0).unsqueeze(-2).to(lengths.dtype)
        return cdist_backward(incoming, own, near, lengths, kind, p, wanted)

    return differentiable("knn", distances, (own, near), (own, near, distances, found), rule)


def _matches(a: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return a.new_empty(sizes(a, 2)[:1], dtype=torch.int64), *_neighbors(a, a, 2)


_TESTS = (
    "float ratio, bool mutual, float? max_distance, Tensor? positions_a, Tensor? positions_b, float radius, "
    "Tensor? count_a, Tensor? count_b) -> (Tensor, Tensor, Tensor)"
)


@kernel("_match(Tensor a, Tensor b, int kind, float p, " + _TESTS, _matches)
def _match(
    a: Tensor, b: Tensor, kind: int, p: float, ratio: float, mutual: bool, max_distance: float | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    results = _matches(a)
    flags = constants.DISTANCE_MATCH_MUTUAL * bool(mutual) | constants.DISTANCE_MATCH_MAX_DISTANCE * (
        max_distance is not None
    )
    names = "matches", "distances", "indices", "positions_a", "positions_b", "radius", "count_a", "count_b"
    named = dict(zip(names, results + rest, strict=True))
    _MATCH(a.get_device(), a=a, b=b, metric=kind, p=p, ratio=ratio, max_distance=max_distance, flags=flags, **named)
    return results


@operator("match(Tensor a, Tensor b, float p, str metric, " + _TESTS)
def match(a: Tensor, b: Tensor, p: float, metric: str, *tests: Any) -> tuple[Tensor, Tensor, Tensor]:
    matches, distances, indices = _match(a, b, metric_code(metric, p), p, *tests)
    return matches, without_gradient("match", distances, a, b), indices

"""A spatial index for the neighbours of points."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tenon._autograd import without_gradient
from tenon._host import as_tensor
from tenon._native import bind, constants
from tenon._ops.distance import as_counts
from tenon.distance import Neighbors
from tenon.errors import Error

_CALLS = {
    name: bind(f"distance_index_{name}") for name in ("create", "add", "remove", "size", "knn", "within", "points")
}

Points = Tensor | Sequence[Tensor]


class Within(NamedTuple):
    """What ``Index.within`` finds. Query q's results are those from ``offsets[q]`` up to ``offsets[q + 1]``."""

    offsets: Tensor
    indices: Tensor
    distances: Tensor


def _padded(points: Points, count: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if not isinstance(points, list | tuple):
        points = as_tensor(points)
        return points, None if count is None else as_counts(as_tensor(count).to(points.device))
    if count is not None or not points:
        raise Error("a list of clouds must not be empty, and takes no count")
    clouds = [as_tensor(cloud) for cloud in points]
    if any(
        cloud.dim() != 2 or (cloud.shape[1], cloud.dtype) != (clouds[0].shape[1], clouds[0].dtype) for cloud in clouds
    ):
        raise Error("each cloud of a list must be [N, D], with one D and one type")
    count = torch.tensor(list(map(len, clouds)), dtype=torch.int32, device=clouds[0].device)
    return torch.nn.utils.rnn.pad_sequence(clouds, True), count


class Index:
    """Exact Euclidean searches among ``points`` [N, 2 or 3], float32 or float64, on their device.

    A batch is [clouds, N, D], with an optional ``count`` of each cloud's rows, or a list of clouds; so are its queries.
    The n-th row that a cloud was ever given has the index n. A point that is not finite is nobody's neighbour, and has
    none. Any number of threads may query one index.
    """

    def __init__(self, points: Points, count: Tensor | None = None) -> None:
        points, count = _padded(points, count)
        self._device, self._dimensions = points.get_device(), points.shape[-1]
        (self._handle,) = _CALLS["create"](self._device, points=points, count=count, index=True)

    def _call(self, name: str, **fields: Any) -> Any:
        return _CALLS[name](self._device, index=self._handle, **fields)

    def __len__(self) -> int:
        return int(self._call("size", size=True)[0][0])

    def add(self, points: Points, count: Tensor | None = None) -> None:
        """Adds points, which take the next indices."""
        points, count = _padded(points, count)
        self._call("add", points=points, count=count)

    def remove(
        self, lower: Sequence[float], upper: Sequence[float], *, outside: bool = False, cloud: int | None = None
    ) -> int:
        """Removes the points in a box, or ``outside`` it, from one ``cloud`` or from all. Returns how many went."""
        if not len(lower) == len(upper) == self._dimensions:
            raise Error(f"lower and upper must each have {self._dimensions} coordinates, like the points")
        flags = constants.DISTANCE_INDEX_OUTSIDE * bool(outside) | constants.DISTANCE_INDEX_ONE_CLOUD * (
            cloud is not None
        )
        return int(self._call("remove", lower=lower, upper=upper, cloud=cloud, flags=flags, removed=True)[0][0])

    def knn(self, queries: Points, k: int, radius: float | None = None, *, count: Tensor | None = None) -> Neighbors:
        """Each query's ``k`` nearest points within ``radius``, in the order and the form of ``tenon.knn``."""
        queries, count = _padded(queries, count)
        limit = {} if radius is None else {"radius": radius, "flags": constants.DISTANCE_INDEX_RADIUS}
        wanted = dict.fromkeys(Neighbors._fields, True)
        distances, indices = self._call("knn", queries=queries, count=count, k=operator.index(k), **wanted, **limit)
        return Neighbors(without_gradient("Index.knn", distances, queries), indices)

    def within(self, queries: Points, radius: float, *, count: Tensor | None = None) -> Within:
        """All the points up to ``radius`` from each query, nearest first. Padded queries have their offsets too."""
        queries, count = _padded(queries, count)
        wanted = dict.fromkeys(Within._fields, True)
        offsets, indices, distances = self._call("within", queries=queries, count=count, radius=float(radius), **wanted)
        return Within(offsets, indices, without_gradient("Index.within", distances, queries))

    def points(self, indices: Tensor) -> Tensor:
        """The coordinates [..., D] of points by their indices, or NaN for one that it does not hold."""
        indices = as_tensor(indices)
        indices = indices.long() if indices.dtype == torch.int32 else indices
        found: Tensor = self._call("points", indices=indices.contiguous(), points=True)[0]
        return found

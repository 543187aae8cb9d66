"""Distances against torch's default route, and Hamming matching against OpenCV."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tenon
import torch
from measure import Run, Work
from tables import Row, Table

# Rows of each side, width and p.
CASES = {
    "descriptors-2k": (2048, 2048, 128, 2.0),
    "descriptors-8k": (8192, 8192, 256, 2.0),
    "points-16k": (16384, 16384, 3, 2.0),
    "manhattan-4k": (4096, 4096, 128, 1.0),
    "chebyshev-4k": (4096, 4096, 128, math.inf),
    "few-queries": (4, 1_000_000, 128, 2.0),
}


def both_ways(
    cdist: Callable[..., torch.Tensor], a: torch.Tensor, b: torch.Tensor, p: float, incoming: torch.Tensor
) -> Any:
    inputs = [x.detach().requires_grad_() for x in (a, b)]
    return torch.autograd.grad(cdist(*inputs, p), inputs, incoming)


def compare(run: Run, name: str) -> Iterator[Row]:
    count, others, width, p = CASES[name]
    a, b = (torch.randn(size, width, device=run.device) for size in (count, others))
    expected = torch.cdist(a[:4].double(), b.double(), p, "donot_use_mm_for_euclid_dist")
    run.check(name, tenon.cdist(a, b, p)[:4], expected, 2e-5)
    run.check(name, tenon.knn(a, b, 2, p).distances[:4], expected.topk(2, largest=False).values, 2e-5)

    def row(work: str, calls: list[Work], passes: int, matrices: int) -> Row:
        # Without a product, a term takes two instructions, each as long as a multiply-add.
        operations = passes * count * others * width * (2 if p == 2 else 4)
        floor = run.floor(operations, a.nbytes + b.nbytes + matrices * 4 * count * others, product=p == 2)
        ours, theirs = run.times(*calls)
        return Row(Table(f"Distances, {run.clock}"), f"{name}, {work}", ours, {"torch": theirs}, floor)

    if count == others:
        yield row("forward", [partial(package.cdist, a, b, p) for package in (tenon, torch)], 1, 1)
    if count == others and run.on_gpu:
        incoming = torch.randn(count, others, device=run.device)
        with torch.enable_grad():
            calls: list[Work] = [partial(both_ways, package.cdist, a, b, p, incoming) for package in (tenon, torch)]
            with_backward = row("with backward", calls, 3, 2)
        yield with_backward
    if p == 2:
        yield row("nearest two", [partial(tenon.knn, a, b, 2), lambda: torch.cdist(a, b).topk(2, largest=False)], 1, 0)


def hamming(run: Run) -> Row:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    a, b = torch.randint(256, (2, 2000, 32), dtype=torch.uint8)
    own_call = partial(tenon.match, a, b)
    peer_call = partial(cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch, a.numpy(), b.numpy(), 2)
    expected = torch.tensor([[match.distance for match in found] for found in peer_call()]).double()
    run.check("hamming", own_call().distances, expected, 0)
    ours, theirs = run.times(own_call, peer_call)
    return Row(Table("Hamming matching, wall time"), "2000 by 2000 of 256 bits, best two", ours, {"OpenCV": theirs})


def rows(run: Run) -> Iterator[Row]:
    for name in CASES if run.on_gpu else ["descriptors-2k", "manhattan-4k", "few-queries"]:
        yield from compare(run, name)
    if not run.on_gpu:
        yield hamming(run)

"""Distances against torch's default route, and Hamming matching against OpenCV."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import tenon
import torch
from measure import Table, check, command_line, figures, kernel_time, kernel_times, wall_time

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


def compare(device: str, names: list[str], kernels: bool = False) -> None:
    time = partial(kernel_time, repeats=3) if device == "cuda" else wall_time
    table = Table(
        f"{'Kernel' if device == 'cuda' else 'Wall'} time in µs, fp32", ["Case", "Work", "Tenon", "torch", "Ratio"]
    )
    for name in names:
        rows, others, width, p = CASES[name]
        a, b = (torch.randn(count, width, device=device) for count in (rows, others))
        expected = torch.cdist(a[:4].double(), b.double(), p, "donot_use_mm_for_euclid_dist")
        check(name, tenon.cdist(a, b, p)[:4], expected, 2e-5)
        check(name, tenon.knn(a, b, 2, p).distances[:4], expected.topk(2, largest=False).values, 2e-5)
        work: dict[str, list[Callable[[], Any]]] = {}
        if rows == others:
            work["forward"] = [partial(package.cdist, a, b, p) for package in (tenon, torch)]
        if rows == others and device == "cuda":
            incoming = torch.randn(rows, others, device=device)
            work["with backward"] = [partial(both_ways, package.cdist, a, b, p, incoming) for package in (tenon, torch)]
        if p == 2:
            work["nearest two"] = [
                partial(tenon.knn, a, b, 2),
                partial(lambda a, b: torch.cdist(a, b).topk(2, largest=False), a, b),
            ]
        for label, calls in work.items():
            ours, theirs = map(time, calls)
            table.row(name, label, *(figures([value]) for value in (ours, theirs, theirs / ours)))
            if kernels:
                print("   ", "; ".join(f"{key} {value:.1f}" for key, value in kernel_times(calls[0], 3).items()))


def hamming() -> None:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    a, b = torch.randint(256, (2, 2000, 32), dtype=torch.uint8)
    own_call, peer_call = (
        partial(tenon.match, a, b),
        partial(cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch, a.numpy(), b.numpy(), 2),
    )
    check(
        "hamming",
        own_call().distances,
        torch.tensor([[m.distance for m in found] for found in peer_call()]).double(),
        0,
    )
    ours, theirs = wall_time(own_call), wall_time(peer_call)
    table = Table("Wall time in µs", ["Case", "Tenon", "OpenCV", "Ratio"])
    table.row("2000 by 2000 of 256 bits, best two", *(figures([value]) for value in (ours, theirs, theirs / ours)))


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    if arguments.device == "gpu":
        compare("cuda", list(CASES), arguments.kernels)
    else:
        compare("cpu", ["descriptors-2k", "manhattan-4k", "few-queries"])
        hamming()

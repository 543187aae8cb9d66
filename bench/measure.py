"""How everything is timed, and how results are printed."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

Work = Callable[[], object]

PRECISIONS = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 1e-3}


@contextmanager
def precision(name: str) -> Iterator[torch.dtype]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = name == "tf32"
    try:
        yield PRECISIONS[name]
    finally:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--kernels", action="store_true", help="also list the time of each of Tenon's kernels")
    return parser


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def kernel_times(work: Work, repeats: int = 10) -> dict[str, float]:
    """Microseconds a call in each GPU kernel, copy and fill, after a warm-up."""
    for _ in range(3):
        work()
    wait()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(repeats):
            work()
        wait()
    return {event.key: event.device_time_total / repeats for event in profile.key_averages() if event.device_time_total}


def kernel_time(work: Work, repeats: int = 10) -> float:
    return sum(kernel_times(work, repeats).values())


def print_kernels(times: dict[str, float], wanted: bool) -> None:
    if wanted:
        print("   ", "; ".join(f"{name[:32]} {time:.1f}" for name, time in times.items()))


def wall_time(work: Work) -> float:
    """Microseconds a call: the median of five back-to-back loops, after a warm-up.

    Take it before any kernel time: the profiler leaves every later CUDA call of the process slower.
    """

    def loop(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats * 1e6

    loop(1)
    repeats = min(max(int(5e4 / loop(1)), 1), 300)
    return statistics.median(loop(repeats) for _ in range(5))


def check(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((got.double() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise SystemExit(f"{name}: the relative error is {error:.2e}, over {tolerance}")


class Table:
    """Prints a Markdown table a row at a time."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        print(f"\n{title}\n")
        self.row(*columns)
        print("|" + "---|" * len(columns))

    def row(self, *cells: str) -> None:
        print("| " + " | ".join(cells) + " |", flush=True)


def figures(values: Iterable[float]) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def mean_ratio(theirs: Iterable[float], ours: Iterable[float]) -> float:
    return statistics.geometric_mean(peer / tenon for peer, tenon in zip(theirs, ours, strict=True))

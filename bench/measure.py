"""How everything is timed, and the floor that the hardware sets."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

Work = Callable[[], object]

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 1e-3}


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def kernel_times(work: Work, repeats: int = 5) -> dict[str, float]:
    """Microseconds a call in each GPU kernel, copy and fill, after a warm-up."""
    for _ in range(3):
        work()
    wait()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(repeats):
            work()
        wait()
    return {event.key: event.device_time_total / repeats for event in profile.key_averages() if event.device_time_total}


def wall_times(*works: Work) -> list[float]:
    """Microseconds a call of each: the median of five back-to-back loops, after a warm-up.

    They take turns, so that a slow spell of the machine falls on all. Take them before any kernel time: the profiler
    leaves every later CUDA call of the process slower.
    """

    def loop(work: Work, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats * 1e6

    def repeats(work: Work) -> int:
        first = loop(work, 1)
        return 1 if first > 2e6 else min(max(int(5e4 / loop(work, 1)), 1), 300)

    counts = list(map(repeats, works))
    rounds = [list(map(loop, works, counts)) for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_times(device: str, *works: Work) -> list[float]:
    """On the CPU the best of eight wall times, since a shared one can run at half its speed for seconds."""
    tries = [wall_times(*works) for _ in range(8 if device == "cpu" else 1)]
    return [min(times) for times in zip(*tries, strict=True)]


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@cache
def operation_rate(device: str, precision: str, _threads: int) -> float:
    """Operations a microsecond in the faster of PyTorch's large product and large convolution."""
    draw, size = partial(torch.randn, device=device, dtype=DTYPES[precision]), 8192 if device == "cuda" else 2048
    matrix, image, weight = draw(size, size), draw(size // 2048, 256, 64, 64), draw(256, 256, 3, 3)
    before = torch.backends.cuda.matmul.allow_tf32
    allow_tf32(precision == "tf32")
    times = peak_times(device, partial(torch.mm, matrix, matrix), partial(torch.conv2d, image, weight, padding=1))
    allow_tf32(before)
    return 2 * max(matrix.numel() * size / times[0], image.numel() * 256 * 9 / times[1])


@cache
def byte_rate(device: str, _threads: int) -> float:
    """Bytes a microsecond that a large copy reads and writes."""
    source, target = torch.ones(2, 1 << 27, device=device)
    return 2 * total_bytes([source]) / peak_times(device, partial(target.copy_, source))[0]


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@dataclass(frozen=True)
class Run:
    """What one process of a benchmark measures."""

    device: str
    precision: str
    list_kernels: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def clock(self) -> str:
        """What :meth:`times` measures."""
        return "kernel time" if self.on_gpu else "wall time"

    def times(self, *works: Work) -> list[float]:
        """Tenon's work comes first."""
        if not self.on_gpu:
            return wall_times(*works)
        parts = list(map(kernel_times, works))
        if self.list_kernels:
            print("; ".join(f"{name[:32]} {time:.1f}" for name, time in parts[0].items()), file=sys.stderr)
        return [sum(part.values()) for part in parts]

    def floor(self, operations: float, moved_bytes: float, product: bool = True) -> float:
        """In microseconds. Tensor cores serve a float32 product too, so its floor is TF32's."""
        unit = "tf32" if product and self.on_gpu and self.precision == "fp32" else self.precision
        threads = torch.get_num_threads()
        return max(
            operations / operation_rate(self.device, unit, threads), moved_bytes / byte_rate(self.device, threads)
        )

    def check(self, name: str, got: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
        tolerance = TOLERANCES[self.precision] if tolerance is None else tolerance
        error = float((got.detach().double() - expected.detach()).norm() / expected.detach().norm())
        if not error <= tolerance:
            raise RuntimeError(f"{name}, {self.precision}: the relative error is {error:.2e}, over {tolerance}")

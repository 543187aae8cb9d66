"""The extractor of examples-cpp/aliked_match against plain PyTorch. It needs ALIKED's weights in TENON_DATA."""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import torch
from measure import Run, Work, wall_times
from plain_aliked import extract
from safetensors.torch import load_file
from tables import Row, Table

FOLDER = Path(os.environ.get("TENON_DATA", "../shared/data"), "aliked")


def peak_mib(work: Work, device: str) -> float:
    """What PyTorch's tensors hold at once, beyond what they held before."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profile:
        work()
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    events = [
        event
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    ]
    return (
        float(max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))
        / 2**20
    )


def rows(run: Run) -> Iterator[Row]:
    device, on, file = run.device, "gpu" if run.on_gpu else "cpu", FOLDER / "aliked-n16.safetensors"
    weights, cases = load_file(file, device), []
    original = cv2.imread(str(FOLDER / "images/tum_a.png"))
    if original is None:
        raise RuntimeError(f"{FOLDER} has no images/tum_a.png")
    for width, height in [(640, 480), (1600, 1200)]:
        picture = cv2.resize(original, (width, height))
        with tempfile.NamedTemporaryFile(suffix=".png") as png:
            cv2.imwrite(png.name, picture)
            printed = subprocess.check_output(
                [
                    "aliked_match",
                    str(file),
                    png.name,
                    png.name,
                    "--device",
                    on,
                    "--repeats",
                    "101" if on == "gpu" else "5",
                ],
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
            )
        work = partial(
            extract, weights, (torch.from_numpy(picture).permute(2, 0, 1).flip(0).contiguous() / 255).to(device)
        )
        found = re.search(r"keypoints: (\d+).*one image +(\S+) ms, (\S+) MiB", printed, re.DOTALL)
        if found is None or abs(int(found[1]) / len(work()["scores"]) - 1) > 0.005:
            raise RuntimeError(f"the keypoints differ:\n{printed}")
        size, plain = f"{width} by {height}", {"Plain PyTorch": wall_times(work)[0]}
        yield Row(Table("ALIKED, wall time"), size, 1000 * float(found[2]), plain)
        cases.append((size, float(found[3]), work))
    for size, peak, work in cases:
        yield Row(Table("ALIKED, peak MiB", is_time=False), size, peak, {"Plain PyTorch": peak_mib(work, device)})

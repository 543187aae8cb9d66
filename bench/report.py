"""Runs the benchmarks, and rewrites their tables in docs/performance.md and its chart."""

import argparse
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tenon
import torch
from chart import chart
from measure import DTYPES, Run, allow_tf32
from tables import Row, render, with_section

# Each is a module with a function `rows`, and has these precisions on a GPU.
BENCHMARKS = {
    "deform": list(DTYPES),
    "sparse": list(DTYPES),
    "files": ["fp32", "fp16"],
    "layers": list(DTYPES),
    "cliffs": ["fp32"],
    "training": list(DTYPES),
    "octree": ["fp32", "fp16"],
    "features": ["fp32", "fp16"],
    "distance": ["fp32"],
    "neighbours": ["fp32"],
    "shapes": ["fp32", "fp16"],
}

# The benchmarks that the page has for the CPU, for Hopper's kernels, and for the Ampere-class ones.
SECTIONS = {
    "cpu": [name for name in BENCHMARKS if name not in ("layers", "cliffs")],
    "gpu": list(BENCHMARKS),
    "ampere": ["deform", "layers", "files", "training", "features"],
}


def rows_of(benchmark: str, run: Run) -> list[Row]:
    allow_tf32(run.precision == "tf32")
    torch.set_grad_enabled(benchmark == "training")
    if not run.on_gpu:
        torch.set_num_threads(2)
    return list(importlib.import_module(benchmark).rows(run))


def in_a_new_process(benchmark: str, run: Run) -> list[Row]:
    """spconv keeps its tuning when its TF32 flag changes, and the profiler slows what follows it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(rows_of, benchmark, run).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("benchmarks", nargs="*", help=f"some of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--kernels", action="store_true", help="also list the time of each of Tenon's kernels")
    parser.add_argument("--page", type=Path, default=Path(__file__).parent.parent / "docs/performance.md")
    arguments = parser.parse_args()
    section = "ampere" if arguments.device == "gpu" and "sm_90a" not in tenon.build_info() else arguments.device
    if unknown := set(arguments.benchmarks) - set(SECTIONS[section]):
        parser.error(f"there is no benchmark {', '.join(unknown)}; this build has {', '.join(SECTIONS[section])} there")
    if not arguments.page.is_file():
        parser.error(f"{arguments.page} is not a file")
    device, unit = ("cuda", "µs") if arguments.device == "gpu" else ("cpu", "ms")
    failed = []
    for benchmark in arguments.benchmarks or SECTIONS[section]:
        runs = [
            Run(device, name, arguments.kernels) for name in BENCHMARKS[benchmark][: 1 if device == "cpu" else None]
        ]
        try:
            tables = render({run.precision: in_a_new_process(benchmark, run) for run in runs}, unit)
        except Exception:
            traceback.print_exc()
            failed.append(benchmark)
            continue
        print(tables, end="\n\n", flush=True)
        page = with_section(arguments.page.read_text("utf-8"), section, benchmark, tables)
        arguments.page.write_text(page, "utf-8")
        arguments.page.with_suffix(".svg").write_text(chart(page), "utf-8")
    if failed:
        raise SystemExit(f"these failed, and their tables are unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()

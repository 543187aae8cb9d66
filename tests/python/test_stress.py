"""Fault injection, hostile arguments and endurance, through the tenon-stress program."""

import re
import shutil
from pathlib import Path

import pytest
import stand_ins
import torch


def stress(*arguments, **environment):
    done = stand_ins.run("tenon-stress", *arguments, **environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def test_the_catalogue_has_every_entry_point():
    headers = "".join(path.read_text() for path in (Path(__file__).parents[2] / "include/tenon").glob("*.h"))
    assert set(stress("list").split()) == set(re.findall(r"tenon_status (tenon_\w+)\(", headers))


def test_every_injected_fault_is_survived(tmp_path):
    assert re.fullmatch(r"\d{4,} faults injected\n", stress("faults", **stand_ins.machine(tmp_path)))


def test_no_call_needs_a_large_allocation():
    assert stress("no-memory") == ""


def test_hostile_arguments(device):
    seeds = 5000 if device.type == "cuda" else 100_000
    accepted = int(stress("hostile", device.type.replace("cuda", "gpu"), seeds).split()[0])
    assert seeds / 10 < accepted < seeds * 0.9


def test_handles_are_shared_by_threads_and_destroyed_in_any_order(device):
    assert stress("handles", device.type.replace("cuda", "gpu"), 20).startswith("20 sets of handles")


def test_a_million_calls_leave_memory_flat():
    assert "after 1000000 calls" in stress("calls", "cpu", 1_000_000)


@pytest.mark.parametrize(
    ("plant", "check", "complaint"),
    [
        ("leak-on-failure", "faults", "leaks after"),
        ("context", "faults", "the context or the capture mode changed"),
        ("status", "faults", "wrong status"),
        ("allocate", "no-memory", "memory allocation of 65536 bytes failed"),
        ("status", "hostile cpu 300", "gave status 8"),
        ("write", "hostile cpu 300", "wrote before refusing"),
        ("overrun", "hostile cpu 300", "a write landed after a buffer"),
        ("leak", "calls cpu 1000", "memory is not flat"),
    ],
)
def test_a_planted_fault_fails_its_check(tmp_path, plant, check, complaint):
    machine = stand_ins.machine(tmp_path) if check == "faults" else {}
    done = stand_ins.run("tenon-stress", *check.split(), TENON_TEST_PLANT=plant, **machine)
    assert done.returncode != 0 and complaint in done.stderr


@pytest.mark.parametrize("copies", [0, 1, 2])
def test_any_number_of_cublas_copies(cuda, tmp_path, copies):
    torch.ones(9, 9, device=cuda).square().matmul(torch.ones(9, 9, device=cuda))
    own = Path(re.search(r"/\S+/libcublas\.so\S*", Path("/proc/self/maps").read_text())[0])
    preload = [own, shutil.copy(own, tmp_path / "libcublas.so.1")][:copies]
    assert stress("crowded", LD_PRELOAD=" ".join(map(str, preload))).startswith(f"{copies} copies")

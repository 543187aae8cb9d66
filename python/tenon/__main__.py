"""``python -m tenon doctor``: reports on CUDA in a process that has loaded PyTorch."""

import argparse
import ctypes
import importlib
import sys
from pathlib import Path

_Receive = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("receive", _Receive),
        ("context", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


class _Error(ctypes.Structure):
    _fields_ = (("status", ctypes.c_int32), ("driver_code", ctypes.c_int32), ("message", ctypes.c_char * 1016))


def _pytorch_loads() -> bool:
    try:
        importlib.import_module("tenon._native")
    except (ImportError, OSError) as error:
        print(f"problem: Tenon cannot be imported: {error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser("python -m tenon", description="The exit code is 1 if the doctor finds a problem.")
    parser.add_argument("command", choices=["doctor"])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--no-self-test", action="store_true")
    options, problems, error = parser.parse_args(), ctypes.c_int32(), _Error()
    receive, loads = _Receive(lambda _, report: print(report.decode(), end="")), _pytorch_loads()
    arguments = _Arguments(ctypes.sizeof(_Arguments), receive, None, options.json | options.no_self_test << 1)
    doctor = ctypes.CDLL(str(Path(__file__).with_name("libtenon_doctor.so.1")))
    if doctor.tenon_doctor_report(*map(ctypes.byref, (arguments, problems, error))):
        parser.exit(2, f"error: {error.message.decode()}\n")
    return int(problems.value > 0 or not loads)


if __name__ == "__main__":
    sys.exit(main())

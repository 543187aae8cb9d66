"""``python -m tenon``: the doctor, in a process that has loaded PyTorch; and running a script on Tenon's layers."""

import argparse
import ctypes
import importlib
import runpy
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


def _run(options: argparse.Namespace) -> int:
    importlib.import_module("tenon._provide").provide(*options.provide.split(","))
    sys.argv = [options.script, *options.arguments]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(options.script).resolve().parent)
        runpy.run_path(options.script, run_name="__main__")
    return 0


def _doctor(options: argparse.Namespace) -> int:
    problems, error = ctypes.c_int32(), _Error()
    receive, loads = _Receive(lambda _, report: print(report.decode(), end="")), _pytorch_loads()
    arguments = _Arguments(ctypes.sizeof(_Arguments), receive, None, options.json | options.no_self_test << 1)
    doctor = ctypes.CDLL(str(Path(__file__).with_name("libtenon_doctor.so.1")))
    if doctor.tenon_doctor_report(*map(ctypes.byref, (arguments, problems, error))):
        print(f"error: {error.message.decode()}", file=sys.stderr)
        return 2
    return int(problems.value > 0 or not loads)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tenon")
    commands = parser.add_subparsers(required=True, dest="command")
    doctor = commands.add_parser("doctor", help="reports on CUDA; the exit code is 1 if it finds a problem")
    doctor.add_argument("--json", action="store_true")
    doctor.add_argument("--no-self-test", action="store_true")
    run = commands.add_parser("run", help="runs a script after tenon.provide")
    run.add_argument(
        "--provide", default="spconv,ocnn,mmcv", help="the packages to stand in for (default: %(default)s)"
    )
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module's name")
    run.add_argument("script")
    run.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    return _run(options) if options.command == "run" else _doctor(options)


if __name__ == "__main__":
    sys.exit(main())

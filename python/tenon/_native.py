"""Tenon's C calls as Python functions, laid out by the headers that come with the libraries."""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tenon import _bridge, _host
from tenon.errors import failure

_FOLDER = Path(__file__).parent
_LIBRARIES = {
    name: ctypes.CDLL(str(_FOLDER / f"libtenon_{name}.so.1"))
    for name in ("deform", "sparse", "distance", "network", "features")
}
_HEADERS = re.sub(
    r"//.*|\bconst |\bstruct (?!\w+ \{)", "", "".join(path.read_text() for path in _FOLDER.glob("include/tenon/*.h"))
)
_STRUCTS = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", _HEADERS, re.DOTALL))

# The bridge's letter for each type of field that Python fills, apart from nested structs and handles.
_KINDS = {
    **dict.fromkeys(["int32_t", "uint32_t"], "i"),
    **dict.fromkeys(["int64_t", "uint64_t"], "q"),
    "double": "d",
    "tenon_device": "D",
    "tenon_dtype": "Y",
    "tenon_tensor*": "T",
    "tenon_tensor**": "L",
    "tenon_sparse_map*": "M",
    "tenon_array**": "a",
    "tenon_sparse_held_map*": "m",
    "int64_t*": "n",
}

constants = SimpleNamespace(**{name: int(value) for name, value in re.findall(r"#define TENON_(\w+) (\d+)", _HEADERS)})


def _export(name: str) -> Any:
    return _LIBRARIES[name.split("_")[1]][name]


def call_on_handle(name: str, handle: Any, result: ctypes.Structure) -> None:
    """``tenon_<name>``, which fills a struct and cannot fail on a live handle."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    if status := _export(f"tenon_{name}")(
        ctypes.c_void_p(pointer_of(handle, b"tenon handle")), ctypes.byref(result), None
    ):
        raise failure(f"tenon_{name} failed", status)


def address(name: str) -> int:
    return ctypes.cast(_export(name), ctypes.c_void_p).value or 0


def _layout(struct: str) -> tuple[int, list[Any]]:
    """Argument structs have no padding, and every field has eight bytes but those of 32 bits."""
    fields, offset = [], 0
    for declaration in _STRUCTS[struct].split(";")[:-1]:
        found = re.fullmatch(r"\s*(\w+) (\**)(\w+)(?:\[(\d+)\])?", declaration)
        base, stars, name, count = found.groups("0") if found else ("a callback", "*", "", "0")
        kind, detail = _KINDS.get(base + stars), 0
        if stars and f"{base}_destroy(" in _HEADERS:
            kind, detail = "H" if stars == "*" else "h", address(f"{base}_destroy")
        nested = stars == "*" and "struct_size" in _STRUCTS.get(base, "")
        if kind or nested:
            fields.append((sys.intern(name), kind or "S", offset, int(count), _layout(base) if nested else detail))
        offset += (4 if kind in ("i", "Y") else 8) * max(int(count), 1)
    return offset, fields


def bind(name: str) -> Callable[..., Any]:
    """``tenon_<name>``, to be called with a GPU's number, or -1, and then its fields by name.

    A nested struct is a dict. A result is asked for with True, and the call returns a tuple of those named. A map
    that is asked for with "capsule" comes as one, with its output rows.
    """
    found = re.search(rf"tenon_{name}\(tenon_exec \*exec,\s*(\w+) \*args", _HEADERS)
    if found is None:
        raise ImportError(f"Tenon's headers have no call tenon_{name}; reinstall the package")
    return _bridge.bind(address(f"tenon_{name}"), _layout(found[1]))


def _text(name: str) -> str:
    export = _export(name)
    export.restype = ctypes.c_char_p
    return bytes(export()).decode()


def build_info() -> str:
    """The version, the CUDA release and the GPU architectures of this build."""
    return _text("tenon_deform_build_info")


_host.lend_to_bridge(constants.FLAG_ALLOW_TF32, constants.FLAG_DETERMINISTIC)
__version__ = _text("tenon_deform_version")

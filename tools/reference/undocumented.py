"""Fails if a public type, function or constant of C, C++ or Python has no comment. Members go with their type.

Usage: undocumented.py FOLDER, with Doxygen's XML.
"""

import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

MODULES = (
    "tenon",
    "tenon.features",
    "tenon.spconv",
    "tenon.spconv.functional",
    "tenon.spconv.utils",
    "tenon.ocnn",
    "tenon.mmcv",
)


def _is_described(element: ElementTree.Element) -> bool:
    parts = [*element.findall("briefdescription"), *element.findall("detaileddescription")]
    return any(text.strip() for part in parts for text in part.itertext())


def in_headers(folder: Path) -> set[str]:
    """Overloads share a comment, as do a C function and its arguments, and a name that two namespaces offer."""
    names: dict[bool, set[str]] = {True: set(), False: set()}
    for file in folder.glob("*.xml"):
        for compound in ElementTree.parse(file).iter("compounddef"):
            scope, is_type = compound.findtext("compoundname", ""), compound.get("kind") in ("class", "struct")
            if is_type and not _is_member(scope):
                names[_is_described(compound)].add(scope)
            for member in compound.iter("memberdef") if compound.get("kind") in ("file", "namespace") else ():
                names[_is_described(member)].add(member.findtext("qualifiedname") or member.findtext("name", ""))
    described = {name.rpartition("::")[2] for name in names[True]}
    return {name for name in names[False] if name.rpartition("::")[2].removesuffix("_args") not in described}


def _is_member(name: str) -> bool:
    return name.rpartition("::")[0].rpartition("::")[2][:1].isupper()


def in_python() -> Iterator[str]:
    """A class may inherit its docstring from another of Tenon's."""
    for module in map(importlib.import_module, MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            value = getattr(module, name)
            owners = [x for x in getattr(value, "__mro__", [value]) if getattr(x, "__module__", "").startswith("tenon")]
            if owners and callable(value) and not any(inspect.cleandoc(x.__doc__ or "") for x in owners):
                yield f"{module.__name__}.{name}"


if __name__ == "__main__":
    if missing := sorted([*in_headers(Path(sys.argv[1])), *in_python()]):
        sys.exit("These public names have no comment:\n" + "\n".join(missing))

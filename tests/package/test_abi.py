"""Today's C ABI against each release's. abi/<version> holds a release's headers, and never changes."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RELEASES = sorted(path.name for path in (ROOT / "abi").iterdir())


def source(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("tenon/*.h")))


def declarations(text):
    """A struct's fields, a constant's value, or a function's or a typedef's whole declaration, by name.

    The headers are generated, so the same text means the same layout.
    """
    text = re.sub(r"//.*|/\*.*\*/|\bstruct (?=\w+ [^{])|extern .C. \{", "", text)
    found = {name: [value] for name, value in re.findall(r"#define (\w+) (.+)", text)}
    text = " ".join(re.sub(r"#.*", "", text).split())
    struct = re.compile(r"typedef struct (\w+) \{(.*?); \} \w+;")
    found |= {name: fields.split(";") for name, fields in struct.findall(text)}
    for statement in struct.sub("", text).replace("}", "").split(";")[:-1]:
        found[re.search(r"(\w+)(\)?\(|$)", statement)[1]] = [statement.strip()]
    return found


def breaks(earlier, today):
    today = declarations(today)
    return [
        name
        for name, parts in declarations(earlier).items()
        if today.get(name, [])[: len(parts) if "struct_size" in parts[0] else None] != parts
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_the_abi_has_only_grown(release):
    assert breaks(source(ROOT / "abi" / release), source(ROOT / "include")) == []


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("TENON_FLAG_NO_CUBLAS 8", "TENON_FLAG_NO_CUBLAS 16", ["TENON_FLAG_NO_CUBLAS"]),
        ("int32_t threads;", "int64_t threads;", ["tenon_exec"]),
        ("int32_t threads;", "int32_t first;\n  int32_t threads;", ["tenon_exec"]),
        ("} tenon_tensor;", "int64_t more;\n} tenon_tensor;", ["tenon_tensor"]),
        ("tenon_distance_knn(", "tenon_distance_nearest(", ["tenon_distance_knn"]),
        ("tenon_deform_version(void)", "tenon_deform_version(int)", ["tenon_deform_version"]),
        ("typedef int32_t tenon_status", "typedef int64_t tenon_status", ["tenon_status"]),
        ("} tenon_exec;", "int64_t more;\n} tenon_exec;\nvoid tenon_more(void);\n#define TENON_MORE 1", []),
    ],
)
def test_a_planted_change_is_judged_rightly(old, new, broken):
    earlier = source(ROOT / "abi" / RELEASES[0])
    assert old in earlier and breaks(earlier, earlier.replace(old, new)) == broken


@pytest.mark.parametrize("release", RELEASES)
def test_a_program_on_earlier_headers_runs_on_todays_libraries(release, tmp_path):
    libraries = ROOT / "build/prefix/lib"
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltenon_deform"]
    subprocess.run(
        ["cc", "-std=c99", f"-I{ROOT}/abi/{release}", ROOT / "tests/cpp/plain_c.c", "-o", tmp_path / "app", *linking],
        check=True,
    )
    assert subprocess.run([tmp_path / "app"]).returncode == 0

"""The installed prefix and the CMake project, as a consumer meets them. Run through `make test`."""

import hashlib
import os
import re
import shutil
import struct
import subprocess
import sys
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = sorted(path.stem for path in (ROOT / "include/tenon").glob("*.h") if path.stem != "common")
FIRST_CALL = ROOT / "examples-cpp/first_call/main.cpp"


@pytest.fixture(autouse=True)
def unoptimised(monkeypatch):
    """Several tests build the libraries again, and speed is not what they test."""
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
    monkeypatch.setenv("CXXFLAGS", "-O0")


def run(*command, **environment):
    done = subprocess.run([str(word) for word in command], env=os.environ | environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def cargo_target():
    """For builds without nvcc. It starts as a copy of the main one, whose build tools cargo then reuses."""
    folder = ROOT / "target/without-nvcc"
    if not (folder / "release").exists():
        shutil.copytree(ROOT / "target/release", folder / "release")
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A copy somewhere else, with a space in its path."""
    return Path(shutil.copytree(ROOT / "build/prefix", tmp_path_factory.mktemp("moved") / "a prefix", symlinks=True))


def build_consumer(folder, how, *options, source=FIRST_CALL, **environment):
    (folder / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.18)\nproject(app CXX)\n{how}\n"
        f'add_executable(app "{source}")\ntarget_link_libraries(app PRIVATE Tenon::deform)\n'
    )
    run("cmake", "-S", folder, "-B", folder / "build", *options, **environment)
    return run("cmake", "--build", folder / "build", "--verbose", **environment)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_exports_its_header_and_needs_only_the_c_runtime(prefix, library):
    path = prefix / f"lib/libtenon_{library}.so"
    header = re.sub(r"//.*", "", (prefix / f"include/tenon/{library}.h").read_text())
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", path).splitlines()}
    assert exported == set(re.findall(r"\b(tenon_\w+)\(", header))
    dynamic = run("readelf", "-d", path)
    assert f"soname: [libtenon_{library}.so.1]" in dynamic and "NODELETE" in dynamic
    needed = re.findall(r"Shared library: \[(.+?)\]", dynamic)
    assert needed and all(re.match(r"(lib(c|m|dl|pthread|gcc_s)\.so|ld-linux)", name) for name in needed)


def test_a_moved_prefix_serves_a_consumer_without_rust_or_cuda(prefix, tmp_path):
    path = os.pathsep.join(folder for folder in os.environ["PATH"].split(os.pathsep) if "cargo" not in folder)
    how = "find_package(Tenon 0.1 CONFIG REQUIRED)\nfind_package(Tenon CONFIG REQUIRED COMPONENTS deform)"
    log = build_consumer(tmp_path, how, f"-DCMAKE_PREFIX_PATH={prefix}", PATH=path)
    assert "libtenon_deform" in log and not re.search(r"cuda|cublas", log.replace(str(tmp_path), ""), re.IGNORECASE)
    assert run(tmp_path / "build/app").startswith("2.5 on ")
    assert not [file for file in prefix.glob("lib/*/**/*.*") if str(ROOT) in file.read_text()]


@pytest.mark.parametrize(
    ("request_", "message"),
    [("99 CONFIG REQUIRED", "compatible"), ("CONFIG REQUIRED COMPONENTS torch", "TENON_TORCH_ROOT")],
)
def test_an_unmet_request_is_explained(prefix, tmp_path, request_, message):
    with pytest.raises(AssertionError, match=message):
        build_consumer(tmp_path, f"find_package(Tenon {request_})", f"-DCMAKE_PREFIX_PATH={prefix}")


@pytest.mark.parametrize("release", ["oldest", "current"])
def test_the_adapter_works_through_find_package_torch(prefix, front_end_files, release):
    libtorch, folder = ROOT / f".deps/libtorch-{release}", front_end_files
    if not libtorch.exists():
        pytest.skip("needs micromamba, to fetch libtorch")
    sources = ROOT / "tests/cpp"
    (folder / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.18)
        project(app C CXX)
        find_package(Torch REQUIRED)
        find_package(Tenon CONFIG REQUIRED COMPONENTS torch)
        include_directories("{ROOT}/examples-cpp")
        add_link_options(-Wl,--as-needed)
        add_executable(front_end "{sources}/front_end.cpp")
        target_link_libraries(front_end PRIVATE Tenon::torch_deform)
        add_executable(operators {" ".join(f'"{path}"' for path in sources.glob("torch_*.cpp"))})
        set_target_properties(operators PROPERTIES UNITY_BUILD ON)
        target_link_libraries(operators PRIVATE Tenon::torch)""")
    # conda-forge's libtorch needs its own libstdc++. CMake gives no search path to a folder that the flags name.
    flags = f"-L{libtorch}/lib -Wl,-rpath,{libtorch}/lib"
    options = f"-DCMAKE_PREFIX_PATH={prefix};{libtorch}", f"-DCMAKE_EXE_LINKER_FLAGS={flags}"
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build", "-j", 2)
    run(folder / "build/front_end", "cpu", folder)
    run(folder / "build/operators", "cpu")


def test_pkg_config_serves_plain_c(prefix, tmp_path):
    tool = shutil.which("pkg-config") or "pkgconf-pypi"
    command = (
        f'eval cc -std=c99 "{ROOT}/tests/cpp/plain_c.c" -o "{tmp_path}/app" "$({tool} --cflags --libs tenon-deform)"'
    )
    run("sh", "-c", command, PKG_CONFIG_PATH=str(prefix / "lib/pkgconfig"))
    run(tmp_path / "app", LD_LIBRARY_PATH=str(prefix / "lib"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository with the files of the working tree."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-qb", "main"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", "-C", folder, *command)
    return folder.as_uri()


@pytest.mark.parametrize(
    "how",
    [
        f'add_subdirectory("{ROOT}" tenon EXCLUDE_FROM_ALL)',
        "include(FetchContent)\nFetchContent_Declare(Tenon GIT_REPOSITORY URL GIT_TAG main)\n"
        "FetchContent_MakeAvailable(Tenon)",
    ],
    ids=["add_subdirectory", "FetchContent"],
)
def test_a_source_build_for_the_cpu_only_runs_beside_a_gpu(tmp_path, git_url, cargo_target, how):
    how = how.replace("URL", git_url)
    source = tmp_path / "main.cpp"
    ask_for_a_gpu = (
        "tenon_error e; auto exec = context.exec(); tenon_deform_prepare(&exec, {TENON_DEVICE_CUDA, 0}, &e);"
        'std::printf("%d %s\\n", e.status, e.message); auto input'
    )
    source.write_text(FIRST_CALL.read_text().replace("auto input", ask_for_a_gpu))
    how += '\nif(NOT TARGET Tenon::torch_deform)\nmessage(FATAL_ERROR "no adapter target")\nendif()'
    options = "-DTENON_NVCC=none", f"-DTENON_CARGO_TARGET_DIR={cargo_target}"
    build_consumer(tmp_path, how, *options, source=source)
    # A GPU that the build cannot use must not keep the program from the CPU.
    run("cc", "-shared", "-fPIC", ROOT / "tests/stand_in/driver.c", "-o", tmp_path / "libcuda.so.1")
    refusal, result = run(tmp_path / "build/app", LD_LIBRARY_PATH=str(tmp_path)).splitlines()
    assert refusal.startswith("5 prepare: this Tenon was built without nvcc") and result == "2.5 on CPU"


def test_pip_makes_a_working_wheel_from_a_git_url(tmp_path, git_url, cargo_target):
    pip, settings = (
        [sys.executable, "-m", "pip", "-q"],
        {"TENON_NVCC": "none", "CARGO_TARGET_DIR": str(cargo_target)},
    )
    run(*pip, "wheel", "--no-deps", "-w", tmp_path, f"git+{git_url}", **settings)
    run(*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("tenon_ops-*-cp310-abi3-*.whl"))
    call = "import tenon, torch; print(tenon.__file__, tenon.cdist(torch.zeros(1, 2), torch.tensor([[3.0, 4]])).item())"
    assert run(sys.executable, "-c", call, PYTHONPATH=f"{tmp_path}/site").split() == [
        f"{tmp_path}/site/tenon/__init__.py",
        "5.0",
    ]
    assert "self-test: sparse on the CPU passed" in run(
        sys.executable, "-m", "tenon", "doctor", PYTHONPATH=f"{tmp_path}/site"
    )


def test_a_missing_nvcc_that_cannot_be_fetched_stops_the_build(tmp_path, cargo_target):
    if shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists():
        pytest.skip("needs a machine without a CUDA toolkit")
    unset = dict.fromkeys(["TENON_NVCC", "CUDACXX", "CUDA_HOME", "CUDA_PATH"], "")
    with pytest.raises(AssertionError, match=r"could\s+not\s+fetch\s+one"):
        run("cmake", "-S", ROOT, "-B", tmp_path, PIP_NO_INDEX="1", **unset)
    build = "cargo", "build", "--release", "--locked", "-p", "tenon-cuda", "--manifest-path", ROOT / "Cargo.toml"
    with pytest.raises(AssertionError, match="or to 'none' for the CPU only"):
        run(*build, CARGO_TARGET_DIR=str(cargo_target), **unset)


def test_the_source_package_has_all_that_a_build_reads(tmp_path, git_url):
    run("git", "clone", "-q", git_url, tmp_path)
    run(
        "sh",
        "-c",
        f"cd {tmp_path} && {sys.executable} -c 'from setuptools import build_meta as b; b.build_sdist(\".\")'",
    )
    with tarfile.open(*tmp_path.glob("tenon_ops-*.tar.gz")) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    read = run("git", "-C", tmp_path, "ls-files", "Cargo.*", "crates", "include", "kernels", "python")
    assert set(read.splitlines()) <= packed


def test_the_moved_doctor_finds_its_libraries(prefix):
    assert "self-test: deform on the CPU passed" in run(prefix / "bin/tenon-doctor")


def test_package_xml_has_the_version(prefix):
    version = ElementTree.parse(prefix / "share/tenon/package.xml").findtext("version")
    assert (prefix / f"lib/libtenon_deform.so.{version}").exists()


def test_the_release_checks_find_planted_faults(tmp_path):
    from dist import FATBIN, faults

    (tmp_path / "app.c").write_text("int gettid(void); char large[20000000] = {1}; int main(void) { return gettid(); }")
    run("cc", tmp_path / "app.c", "-o", tmp_path / "app", "-Wl,-rpath,/somewhere")
    with (tmp_path / "app").open("ab") as file:
        file.write(FATBIN + struct.pack("<Q4xIQ24xQ", 48, 48, 0, 0x8000))
    assert [fault.split()[2] for fault in faults(tmp_path / "app")] == [
        "glibc",
        str((tmp_path / "app").stat().st_size),
        "a",
        "kernels",
    ]


def test_launches_fit_the_shared_memory_unless_kernels_grow():
    from launches import check, static_shared_bytes

    folder = ROOT / "target/release"
    if "sm_90a" not in run(ROOT / "build/prefix/bin/tenon-doctor", "--no-self-test"):
        pytest.skip("needs a build with kernels for 90a")
    kernels = static_shared_bytes(folder, 90)
    assert max(kernels.values()) > 10_000 and re.fullmatch(r"sm_90: \d{3,} calls.*", check(folder, 90, kernels, 20))
    with pytest.raises(SystemExit, match="cuLaunchKernelEx failed"):
        check(folder, 90, kernels | {"deform_column_gradient_f32": 200_000}, 20)


@pytest.mark.parametrize("architecture", [86, 90])
def test_the_ampere_class_kernels_fit_each_card_that_loads_them(architecture):
    from launches import check, static_shared_bytes

    folder = ROOT / "target/release"
    if "sm_80" not in run(ROOT / "build/prefix/bin/tenon-doctor", "--no-self-test"):
        pytest.skip("needs a build with kernels for 80")
    kernels = static_shared_bytes(folder, 80)
    assert re.fullmatch(r"sm_\d+: \d{3,} calls.*", check(folder, architecture, kernels, 20, image=80))
    with pytest.raises(SystemExit, match="cuLaunchKernelEx failed"):
        check(folder, architecture, dict.fromkeys(kernels, 220_000), 20, image=80)


def test_colcon_builds_the_checkout_and_a_package_that_uses_it(tmp_path, git_url, cargo_target):
    run("git", "clone", "-q", git_url, tmp_path / "src/tenon")
    app = tmp_path / "src/app"
    app.mkdir()
    manifest = (ROOT / "package.xml").read_text().replace("<name>tenon", "<name>app")
    (app / "package.xml").write_text(manifest.replace("<export>", "<depend>tenon</depend><export>"))
    (app / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.18)
        project(app CXX)
        find_package(Tenon CONFIG REQUIRED)
        add_executable(app "{FIRST_CALL}")
        target_link_libraries(app PRIVATE Tenon::deform)
        install(TARGETS app)""")
    options = f"--cmake-args -DTENON_NVCC=none -DTENON_CARGO_TARGET_DIR={cargo_target}"
    script = f"cd {tmp_path} && colcon build {options} && . install/setup.sh && install/app/bin/app"
    assert run("sh", "-c", script).splitlines().count("2.5 on CPU") == 1


def test_a_target_folder_outlives_the_checkout_that_filled_it(tmp_path, git_url, cargo_target):
    settings = {"TENON_NVCC": "none", "CARGO_TARGET_DIR": str(cargo_target)}
    first, second = tmp_path / "first", tmp_path / "second"
    build = "cargo", "build", "--release", "--locked", "-p", "tenon-cuda", "--manifest-path"
    run("git", "clone", "-q", git_url, first)
    run(*build, first / "Cargo.toml", **settings)
    first.rename(second)
    (second / "kernels/common/tile.cuh").touch()
    assert "Compiling tenon-cuda" in run(*build, second / "Cargo.toml", **settings)


def test_a_launch_with_another_kernels_parameters_does_not_compile(tmp_path, git_url, cargo_target):
    run("git", "clone", "-q", git_url, tmp_path)
    source = tmp_path / "kernels/sparse/merge.cu"
    source.write_text(source.read_text().replace("(sparse_site_sums, MergeParams)", "(sparse_site_sums, MapParams)"))
    build = "cargo", "build", "--release", "--locked", "-p", "tenon-sparse", "--manifest-path", tmp_path / "Cargo.toml"
    with pytest.raises(AssertionError, match="expected `&MapParams`, found `&MergeParams`"):
        run(*build, TENON_NVCC="none", CARGO_TARGET_DIR=str(cargo_target))


def test_the_readmes_code_compiles(prefix, tmp_path):
    blocks = re.findall(r"```(cpp|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"cpp", "python"}
    for language, code in blocks:
        if language == "python":
            compile(code, "README.md", "exec")
        else:
            (tmp_path / "block.cpp").write_text(code)
            run("c++", "-std=c++17", "-fsyntax-only", "-I", prefix / "include", tmp_path / "block.cpp")


def test_the_demo_keeps_only_a_file_with_the_right_checksum(tmp_path):
    from demo import Published, download

    source, cache = tmp_path / "scan", tmp_path / "cache"
    file = Published(source.as_uri(), hashlib.sha256(b"points").hexdigest())
    cache.mkdir()
    assert download(file, cache) is None
    source.write_bytes(b"point")
    assert download(file, cache) is None and not list(cache.iterdir())
    source.write_bytes(b"points")
    assert download(file, cache).read_bytes() == b"points"


def test_a_public_name_without_a_comment_is_found(tmp_path):
    from reference.undocumented import in_headers

    doxygen = ROOT / ".deps/doxygen/bin/doxygen"
    if not doxygen.exists():
        pytest.skip("needs micromamba, to fetch Doxygen")
    for folder in ("include/tenon", "build"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "include/tenon/new.hpp").write_text(
        "#pragma once\n// Why.\nint told();\nint bare();\nstruct Bare {};\n"
    )
    run("sh", "-c", f"cd {tmp_path} && {doxygen} {ROOT}/tools/reference/Doxyfile")
    assert in_headers(tmp_path / "build/reference/xml") == {"bare", "Bare"}

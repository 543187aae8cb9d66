# Needs Rust, a C++ compiler, make and Python. Everything else is fetched into .deps/; outputs go to build/.

PYTHON ?= python3
VENV := $(CURDIR)/.deps/venv
PREFIX := $(CURDIR)/build/prefix
SITE := $(CURDIR)/build/site
JOBS ?= $(shell nproc)
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror
WITH_TORCH := -DTENON_TORCH_ROOT=$$(echo $(VENV)/lib/*/site-packages/torch)
MAKEFLAGS += --no-print-directory

# A toolkit's nvcc if there is one, else NVIDIA's from PyPI.
ifndef TENON_NVCC
TENON_NVCC := $(shell command -v nvcc || ls /usr/local/cuda/bin/nvcc 2>/dev/null)
endif
ifeq ($(TENON_NVCC),)
TENON_NVCC := $(VENV)/lib/$(shell $(PYTHON) -c 'import sys; print("python%d.%d" % sys.version_info[:2])')/site-packages/nvidia/cu13/bin/nvcc
NVCC_PACKAGES := .deps/nvcc.installed
endif

export TENON_NVCC
export TENON_CUDA_ARCHS
export TENON_DATA ?= $(abspath ../shared/data)
export PATH := $(VENV)/bin:$(PATH):$(CURDIR)/build/examples/bin:$(CURDIR)/build/cpp-tests/bin:$(PREFIX)/bin:$(CURDIR)/target/release

# Environments from conda-forge. Without micromamba, what needs them is reported as skipped.
conda = $(if $(shell command -v micromamba),$(1:%=.deps/%.conda))

# Configures and builds the CMake project $(1) in build/$(2) against the installed prefix.
consumer = cmake -S $(1) -B build/$(2) -DCMAKE_PREFIX_PATH=$(PREFIX) --log-level=WARNING \
	$(3) && cmake --build build/$(2) -j $(JOBS)

# Runs two commands at once, where one would leave a core free, and fails if either does.
beside = ($(1)) & $(2); status=$$?; wait $$! && exit $$status

# Keeps a command's output out of another's, and shows its end.
reported = ($(2) > build/$(1).log 2>&1; status=$$?; tail -n 60 build/$(1).log; exit $$status)
# Beside other work, a spinning OpenMP thread takes the core from the one that it waits for.
PYTEST := OMP_WAIT_POLICY=passive PYTHONPATH=$(SITE) pytest -p no:cacheprovider
FUZZ_AND_PACKAGES = $(call beside,$(call reported,fuzz,$(MAKE) fuzz),$(call reported,package,$(PYTEST) tests/package))

.PHONY: demo run-examples test lint lint-rust headers prefix examples cpp-tests python bench frameworks gpu-bundle release-bundle fuzz jetson aarch64 dist packages reference clean

demo: prefix $(call conda,images)
	$(call consumer,examples-cpp,demo,-DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="$(PREFIX);$(CURDIR)/.deps/images" \
		--log-level=ERROR)
	python tools/demo.py build/demo $(WEIGHTS)

run-examples: examples
	@for example in build/examples/bin/*; do echo "== $${example##*/}"; (cd build/examples && $(CURDIR)/$$example) || exit; done

# With tenon-build among them, cargo would merge its dependencies' features and compile the libraries again.
OPTIMISED := --release --locked --workspace --exclude tenon-build
test: run-examples $(call conda,libtorch-oldest libtorch-current doxygen)
	$(call beside,$(MAKE) -o prefix reference,$(MAKE) -o prefix cpp-tests)
	cargo test $(OPTIMISED)
	cargo build $(OPTIMISED)
	cargo test --locked -p tenon-build $(if $(filter none,$(TENON_NVCC)),,-- --include-ignored)
	ctest --test-dir build/cpp-tests --output-on-failure
	$(call beside,$(FUZZ_AND_PACKAGES),$(PYTEST) tests/python)

# The seeded hostile arguments and then libFuzzer, both under the address sanitizer, which rustc counts as unstable.
FUZZ ?= -seed=1 -runs=30000
SANITIZED = target/$(shell rustc --print host-tuple)/release
FUZZING = -timeout=60 -verbosity=0 -print_funcs=0 -artifact_prefix=$(SANITIZED)/
FUZZER = $(SANITIZED)/fuzz -max_len=13 $(FUZZING)
COVERAGE := -Cpasses=sancov-module $(addprefix -Cllvm-args=-sanitizer-coverage-,level=3 inline-8bit-counters pc-table)
# The shared libraries are linked too, and the sanitizer's runtime comes only with a program.
RUNTIME_LATER := -Clink-arg=-Wl,--warn-unresolved-symbols
fuzz:
	RUSTC_BOOTSTRAP=1 TENON_NVCC=none CARGO_PROFILE_RELEASE_OPT_LEVEL=1 \
		RUSTFLAGS="-Zsanitizer=address -Coverflow-checks $(COVERAGE) $(RUNTIME_LATER)" \
		cargo build --release --locked -p tenon-stress --features libfuzzer-sys --target $(shell rustc --print host-tuple)
	TENON_TEST_NO_GUARDS=1 $(SANITIZED)/tenon-stress hostile cpu 20000
	TENON_TEST_NO_GUARDS=1 $(SANITIZED)/tenon-stress handles cpu 20
	TENON_TEST_NO_GUARDS=1 $(FUZZER) $(FUZZ)
	$(SANITIZED)/fuzz-files -seed_inputs=tests/formats/network-v1.onnx -malloc_limit_mb=64 $(FUZZING) $(FUZZ)
	TENON_TEST_NO_GUARDS=1 TENON_TEST_PLANT=overrun $(FUZZER) -seed=1 -runs=5000 2>&1 | grep -q 'AddressSanitizer: heap-'

# The CPU tests as on a Jetson, under emulation. qemu itself aborts when a forked child starts a thread.
ARM := $(CURDIR)/.deps/aarch64
ARM_CC := $(ARM)/bin/aarch64-conda-linux-gnu-gcc
EMULATED = $(ARM)/bin/qemu-execve-aarch64 -L $(ARM)/aarch64-conda-linux-gnu/sysroot -E LD_LIBRARY_PATH=$$(echo $(ARM)/lib/gcc/aarch64*/*/)
jetson: .deps/build.installed .deps/aarch64.conda .deps/release.conda
	rustup target add aarch64-unknown-linux-gnu
	cmake -S . -B build/jetson -DCMAKE_TOOLCHAIN_FILE=cmake/jetson.cmake -DCMAKE_C_COMPILER=$(ARM_CC) \
		-DTENON_NVCC=$(CURDIR)/.deps/release/bin/nvcc -DCMAKE_INSTALL_MESSAGE=NEVER
	cmake --build build/jetson
	cmake --install build/jetson --prefix build/jetson/prefix
	$(EMULATED) build/jetson/prefix/bin/tenon-doctor > build/jetson/report
	grep 'sm_87' build/jetson/report && grep 'sparse on the CPU passed' build/jetson/report

aarch64: jetson
	TENON_NVCC=none CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$(ARM_CC) CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="$(EMULATED)" \
		cargo test --release --locked --workspace --exclude tenon-build --exclude tenon-stress --tests \
		--target aarch64-unknown-linux-gnu --target-dir target/without-nvcc -- --skip a_forked_child

lint: .deps/build.installed $(NVCC_PACKAGES)
	$(call beside,$(MAKE) .deps/test.installed,$(MAKE) lint-rust)
	git ls-files '*.cpp' '*.hpp' '*.cu' '*.cuh' '*.c' | xargs clang-format --dry-run --Werror
	ruff format --check
	ruff check
	mypy

lint-rust:
	cargo fmt --all --check
	TENON_NVCC=none cargo clippy --locked --workspace --all-targets -- -D warnings
	rustup target add aarch64-unknown-linux-gnu
	TENON_NVCC=none cargo check --locked --workspace --all-targets --target aarch64-unknown-linux-gnu
	cargo run --locked -q -p tenon-build --bin headers -- --check

headers:
	cargo run -q -p tenon-build --bin headers

prefix: .deps/build.installed $(NVCC_PACKAGES)
	cmake -S . -B build/tenon -DTENON_CARGO_TARGET_DIR=$(CURDIR)/target -DTENON_NVCC=$(TENON_NVCC) \
		-DTENON_CUDA_ARCHS="$(TENON_CUDA_ARCHS)" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_INSTALL_MESSAGE=NEVER --log-level=WARNING
	cmake --build build/tenon
	cmake --install build/tenon --prefix $(PREFIX)

examples: prefix .deps/test.installed $(call conda,images)
	$(call consumer,examples-cpp,examples,-DCMAKE_CXX_FLAGS="$(WARNINGS) -O2" $(WITH_TORCH) \
		-DCMAKE_PREFIX_PATH="$(PREFIX);$(CURDIR)/.deps/images")

cpp-tests: prefix .deps/test.installed
	$(call consumer,tests/cpp,cpp-tests,-DCMAKE_C_FLAGS="$(WARNINGS)" -DCMAKE_CXX_FLAGS="$(WARNINGS)" $(WITH_TORCH))

python: prefix .deps/test.installed
	pip install -q --no-build-isolation --no-deps --upgrade --target $(SITE) .

bench: python cpp-tests examples $(call conda,nanoflann)
	PYTHONPATH=$(SITE) python bench/report.py cpu

# CHECKOUTS is a folder with the frameworks that no registry has.
frameworks: python
	pip install -q --no-deps --upgrade --target .deps/frameworks -r tools/requirements-frameworks.txt
	PYTHONPATH=$(SITE):.deps/frameworks python tools/frameworks/compare.py $(CHECKOUTS)

gpu-bundle: examples cpp-tests python
	python tools/bundle.py build/gpu-bundle

release-bundle: examples cpp-tests python dist
	python tools/bundle.py --release build/release-bundle

dist: .deps/build.installed .deps/release.conda
	python tools/dist.py

packages: dist .deps/test.installed
	python tools/packages.py

# It fails on a public name without a comment.
reference: python $(call conda,doxygen)
	PYTHONPATH=$(SITE) pdoc --no-show-source -o build/reference/python tenon tenon.spconv tenon.ocnn tenon.mmcv
ifeq ($(call conda,doxygen),)
	@echo "skipped: the C and C++ reference and the check for comments need micromamba"
else
	.deps/doxygen/bin/doxygen tools/reference/Doxyfile
	PYTHONPATH=$(SITE) python tools/reference/undocumented.py build/reference/xml
endif

clean:
	rm -rf build target

.deps/%.installed: tools/requirements-%.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install -q --no-compile -r $<
	touch $@

.deps/%.conda: tools/conda/%.txt
	micromamba create -q -y -p $(CURDIR)/.deps/$* -c conda-forge --override-channels -f $<
	touch $@

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# Each target sets up what it needs in .venv. Only python3 has to be there.
# `arm` also needs micromamba, and `runtime` needs clang.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest
OPEN_PASSES = .venv-open-passes
ARM = $(CURDIR)/.venv-arm

# JAX stays on the CPU, and libtpu does not ask a cloud's metadata server where it is.
export JAX_PLATFORMS ?= cpu
export TPU_SKIP_MDS_QUERY = 1

.PHONY: demo test exhaustive open-passes arm lint benchmark docs figures site runtime

demo: $(VENV)/base
	$(BIN)/python examples/demo.py

test: $(VENV)/dev
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ARGS)

exhaustive: $(VENV)/dev
	$(PYTEST) -n auto --dist worksteal -m "exhaustive and not open_passes" $(ARGS)

# Add SAMPLE=1 for a seeded sample of the kernels.
open-passes: $(VENV)/dev $(OPEN_PASSES)/ready
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal tests/mosaic/open_passes \
	    -m "open_passes$(if $(SAMPLE), and not exhaustive)" $(ARGS)

# Runs a sample of native code's tests on an emulated ARM processor, or those that ARGS names.
# QEMU_EXECVE makes their subprocesses run there too.
QEMU = $(ARM)/host/bin/qemu-execve-aarch64
ARM_CPU ?= neoverse-n1
arm: $(ARM)/ready
	QEMU_EXECVE=$(QEMU) QEMU_CPU=$(ARM_CPU) SUBPROCESS_SECONDS=3000 \
	    QEMU_LD_PREFIX=$(ARM)/host/aarch64-conda-linux-gnu/sysroot \
	    $(QEMU) $(ARM)/guest/bin/python -m pytest \
	    $(or $(ARGS),-v -m "" @tests/cpu/native/arm_sample.txt)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/dev
	$(PYTEST) benchmarks $(ARGS)

docs: $(VENV)/base
	$(BIN)/python docs/generate.py

# Runs the tutorial, and keeps the pictures that it draws.
figures: $(VENV)/dev
	mkdir -p build/figures
	cd build/figures && PYTHONPATH=$(CURDIR) $(abspath $(BIN))/python \
	    -m tests.docs_runner $(CURDIR)/docs/tutorial.md
	cp build/figures/*.svg docs/figures

# Builds the manual into site/. A warning, such as one for a broken link, fails the build.
site: $(VENV)/site
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

# Rewrites runtime.ll from runtime.c.
CLANG ?= clang
runtime: $(VENV)/base
	$(BIN)/python -m tests.cpu.native.runtime_ir $(CLANG)

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[native]"
	touch $@

$(VENV)/site: $(VENV)/base
	$(BIN)/python -m pip install --quiet --editable ".[site]"
	touch $@

# A vendor's plugin may not be out yet for the newest JAX. The pin keeps pip from going back for one.
SAME_JAX = "jax==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"

$(VENV)/dev: $(VENV)/base
	$(BIN)/python -m pip install --quiet --editable ".[triton,test,lint]"
	$(BIN)/python -m pip install --quiet --editable ".[gpu-compiler]" $(SAME_JAX) \
	    || echo "XLA's CUDA plugin could not be installed, so the tests that need it will skip."
	$(BIN)/python -m pip install --quiet --editable ".[tpu-compiler]" $(SAME_JAX) \
	    || echo "libtpu could not be installed, so the tests that need it will skip."
	touch $@

# The last jaxlib with Mosaic's layout passes. No supported JAX can share an environment with it.
$(OPEN_PASSES)/ready:
	$(PYTHON) -m venv $(OPEN_PASSES)
	$(OPEN_PASSES)/bin/python -m pip install --quiet jaxlib==0.8.1
	touch $@

# The host's pip fills the guest's environment, since an emulated one takes minutes. Debian 12's
# QEMU is too old to run JAX.
ARM_PYTHON = 3.12
$(ARM)/ready: pyproject.toml
	rm -rf $(ARM)
	micromamba create --yes --quiet --channel conda-forge --prefix $(ARM)/host \
	    "qemu-execve-aarch64>=10.2" python=$(ARM_PYTHON) pip
	micromamba create --yes --quiet --channel conda-forge --prefix $(ARM)/guest \
	    --platform linux-aarch64 python=$(ARM_PYTHON)
	$(ARM)/host/bin/python -m pip install --quiet --only-binary :all: --upgrade \
	    $(foreach glibc,2_17 2_27 2_28,--platform manylinux_$(glibc)_aarch64) \
	    --target $(ARM)/guest/lib/python$(ARM_PYTHON)/site-packages --editable ".[test]"
	touch $@

# `make check` compiles every source with warnings as errors, and checks the shipped PTX against its
# source. `make ptx` writes that file afresh.
# The extensions that Python loads are built by `pip install`.

PYTHON ?= $(firstword $(wildcard ../.venv/bin/python) python3)
NVCC ?= $(shell command -v nvcc)
ARM_CC ?= $(shell command -v aarch64-linux-gnu-gcc)

FLAGS := -std=gnu11 -O3 -Wall -Wextra -Wconversion -Wshadow -Wvla -Wstrict-prototypes -Wno-unused-parameter -Werror
PYTHON_FLAGS = -DPy_LIMITED_API=0x030B0000 \
	-isystem "$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')"
GPU_TARGETS = $(foreach code,$(shell $(NVCC) --list-gpu-code),-gencode=arch=$(code:sm_%=compute_%),code=$(code))

# A driver refuses PTX from a newer toolkit than its own, so the PTX comes from an old one.
NVRTC := nvidia-cuda-nvrtc-cu11==11.8.89
NVRTC_HOME := ../build/nvrtc-$(lastword $(subst ==, ,$(NVRTC)))
PTX := ../mithril_ckpt/snapshot/pack.ptx
PRINT_PTX = $(PYTHON) cuda/make_ptx.py $(NVRTC_HOME)/nvidia/cuda_nvrtc/lib

BINDINGS := $(wildcard python_*.c cuda/python_*.c)
CORE := $(filter-out $(BINDINGS) cuda/driver_check.c,$(wildcard *.c cuda/*.c))

.PHONY: check host arm cuda ptx same-ptx
check: host arm cuda same-ptx

host:
	for source in $(CORE) $(BINDINGS); do $(CC) $(FLAGS) $(PYTHON_FLAGS) -c $$source -o /dev/null || exit; done

arm:
ifeq ($(ARM_CC),)
	@echo "skipped: the Arm build needs aarch64-linux-gnu-gcc"
else
	for source in $(CORE); do $(ARM_CC) $(FLAGS) -c $$source -o /dev/null || exit; done
endif

cuda:
ifeq ($(NVCC),)
	@echo "skipped: checking against CUDA's headers and assembler needs nvcc"
else
	out=$$(mktemp -d) && trap 'rm -r "$$out"' EXIT && \
	$(NVCC) -c -Xcompiler -std=gnu11,-Wall,-Werror cuda/driver_check.c -o "$$out/check.o" && \
	$(NVCC) -fatbin -O3 -Werror all-warnings -Xptxas -warn-lmem-usage,-warn-spills $(GPU_TARGETS) \
		$(PTX) -o "$$out/pack.fatbin"
endif

$(NVRTC_HOME):
	$(PYTHON) -m pip install --quiet --no-deps --target $@ $(NVRTC)

ptx: | $(NVRTC_HOME)
	text=$$($(PRINT_PTX)) && printf '%s\n' "$$text" >$(PTX)

same-ptx: | $(NVRTC_HOME)
	$(PRINT_PTX) | cmp - $(PTX) || { echo 'the PTX is out of date: run `make -C native ptx`'; exit 1; }

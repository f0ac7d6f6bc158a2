# Each target sets up the environment that it needs.

PYTHON ?= python3
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
FROM_CONDA_FORGE = $(or $(CONDA),$(error $(@D) needs micromamba, mamba or conda)) create -y -q -p $(CURDIR)/$(@D) -c conda-forge
TORCH = torch==2.13.0
site_packages = $$(echo $(CURDIR)/$(1)/lib/*/site-packages)
export ORT_DISABLE_TELEMETRY ?= 1

# PART=ci narrows a target to the cases that CI runs, and PART=extended to the others. Without it, all run.
ifneq ($(filter-out ci extended,$(PART)),)
$(error PART is ci or extended, not $(PART))
endif
marked = -m "$(1)$(AND_$(PART))"
AND_ci = $() and not extended
AND_extended = $() and extended
PARALLEL = -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow lint test-all test-extended test-providers test-qnn test-webgpu test-openvino test-gpu-build \
	test-models test-system test-lowest bench bench-repair soak

demo: .venv-demo/ready
	.venv-demo/bin/onnxce compare $(addprefix models/digits/,model.onnx int8.onnx int4.onnx) --data models/digits/test.npz \
		--max-accuracy-drop 1% --report demo.html
	.venv-demo/bin/onnxce repair models/digits/int4.onnx models/digits/test.npz --baseline models/digits/model.onnx \
		--max-kl 0.001 -o demo.onnx
	@echo; echo "Open demo.html for the charts, and the digits on which the models disagree."

test: .venv/ready
	.venv/bin/pytest -q $(PARALLEL)

test-all: lint test test-slow test-providers test-models test-system test-lowest demo

# What test-all runs and CI does not.
test-extended:
	$(MAKE) PART=extended test-qnn test-webgpu test-openvino test-models test-system test-lowest

test-slow: .venv/ready
	.venv/bin/pytest -q $(PARALLEL) -m slow

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python tools/lint_source.py

test-providers: test-qnn test-webgpu test-openvino test-gpu-build

# A provider named in ONNXCE_TEST_PROVIDERS fails its tests, rather than skipping them, if it does not load.
on_provider = ONNXCE_TEST_PROVIDERS=$(1) $(2)/bin/python -m pytest -q $(call marked,providers) -k $(1) \
	tests/runtime tests/pytorch tests/diagnosis tests/probing tests/repairing
LAVAPIPE = VK_ICD_FILENAMES=$$(echo $(CURDIR)/.vulkan/share/vulkan/icd.d/lvp_icd.*.json) LD_LIBRARY_PATH=$(CURDIR)/.vulkan/loader

# Intel's plugin offers no device on another maker's CPU, so QEMU then emulates one of Intel's.
ON_INTEL = $(shell grep -qs GenuineIntel /proc/cpuinfo || echo qemu-x86_64 -cpu Haswell,check=off)

test-qnn: .venv/ready
	$(call on_provider,qnn,.venv) $(PARALLEL)

test-webgpu: .venv/ready .vulkan/ready
	$(LAVAPIPE) $(call on_provider,webgpu,.venv)

test-openvino: .venv-openvino/ready .venv-ep-openvino/ready
	$(call on_provider,openvino,.venv-openvino)
	ONNXCE_TEST_PROVIDERS=openvino $(ON_INTEL) .venv-ep-openvino/bin/python -m pytest -q -m providers tests/runtime/test_intel_plugin.py
	PYTHONPATH=$(call site_packages,.venv-ep-openvino) ONNXCE_TEST_PROVIDERS=openvino $(ON_INTEL) .venv-openvino/bin/python \
		-m pytest -q -m providers tests/runtime/test_intel_plugin.py

test-gpu-build: .venv-gpu/ready
	.venv-gpu/bin/python -m pytest -q -m providers -k "cuda or tensorrt or gpu_build" tests/runtime/test_providers.py

test-models: models/generated/$(if $(filter ci,$(PART)),ready-for-ci,ready)
	.venv/bin/pytest -q $(call marked,models) $(addprefix tests/evaluation/test_,language_models.py harness.py real_classifiers.py real_tasks.py)

# Needs Chromium on the PATH.
test-system: .venv/ready
	.venv/bin/pytest -q $(call marked,system)

# CI tries the lowest versions where onnxce leans on them most: the readers, the runtime and packaging.
LOWEST_ci = tests/data tests/test_npy_files.py tests/runtime tests/test_packaging.py
LOWEST_extended = $(addprefix --ignore ,$(LOWEST_ci))

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest -q $(PARALLEL) -m "not providers and not models and not system" --ignore tests/pytorch $(LOWEST_$(PART))

# make bench ARGS="--provider cuda"
bench: models/generated/ready .venv-nncf/ready
	.venv/bin/python -m benchmarks $(ARGS)

# make bench-repair ARGS="sst2-16 dinov2"
bench-repair: models/generated/ready
	TQDM_DISABLE=1 .venv/bin/python models/make_for_repair.py
	.venv/bin/python -m benchmarks.repair $(ARGS)

# make soak ARGS="--provider qnn --minutes 30". WebGPU runs on lavapipe with ON_LAVAPIPE=1.
soak: .venv/ready $(if $(ON_LAVAPIPE),.vulkan/ready)
	$(if $(ON_LAVAPIPE),$(LAVAPIPE)) .venv/bin/python -m tools.soak $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -e ".[report]"
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q -e ".[dev]"
	touch $@

# These builds of ONNX Runtime, and Intel's plugin, would displace one another. Each lies in front of .venv, which has all else.
.venv-openvino/ready .venv-ep-openvino/ready .venv-gpu/ready: .venv-%/ready: .venv/ready
	.venv/bin/python -m venv --clear --without-pip $(@D)
	.venv/bin/pip --python $(@D)/bin/python install -q --no-deps onnxruntime-$*
	echo "import site; site.addsitedir('$(call site_packages,.venv)')" > $(call site_packages,$(@D))/behind.pth
	touch $@

models/generated/ready-for-ci: .venv/ready
	TQDM_DISABLE=1 .venv/bin/python models/make_language_models.py distilgpt2 distilgpt2-int8
	touch $@

# Apart from .venv, since transformers fails beside a torchvision that was built for another PyTorch.
.venv-timm/ready: .venv/ready
	.venv/bin/pip install -q --no-deps --upgrade --target $(@D) timm torchvision==0.28.0
	touch $@

# Without its dependencies, which would bring telemetry. .venv has the others that it needs.
.venv-nncf/ready: .venv/ready
	.venv/bin/pip install -q --no-deps --upgrade --target $(@D) nncf==3.4.0 ninja pydot tabulate
	touch $@

# Olive and Optimum each hold other packages at versions of their own.
PACKAGES_olive = olive-ai==0.13.0 onnxruntime-genai==0.14.0 opentelemetry-sdk==1.39.1 requests
PACKAGES_optimum = optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 "huggingface_hub<1" onnxruntime

.venv-olive/ready .venv-optimum/ready: .venv-%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q $(PACKAGES_$*)
	touch $@

models/generated/ready: .venv/ready .venv-timm/ready .venv-olive/ready .venv-optimum/ready
	TQDM_DISABLE=1 .venv-olive/bin/python models/make_pipeline.py
	TQDM_DISABLE=1 .venv-optimum/bin/python models/make_with_optimum.py
	TQDM_DISABLE=1 .venv/bin/python models/make_language_models.py
	TQDM_DISABLE=1 .venv/bin/python models/make_classifiers.py
	TQDM_DISABLE=1 .venv/bin/python models/make_quantised.py
	touch $@

# Ubuntu 24.04's Python, with each dependency at the lowest version that pyproject.toml allows.
.venv-lowest/ready: pyproject.toml
	$(FROM_CONDA_FORGE) python=3.12.3 pip
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(@D)/lowest.txt
	$(@D)/bin/pip install -q -c $(@D)/lowest.txt -e ".[all]" hypothesis psutil pytest pytest-xdist scipy
	touch $@

.vulkan/ready:
	$(FROM_CONDA_FORGE) mesa-lavapipe libvulkan-loader
	mkdir -p .vulkan/loader
	ln -sf ../lib/libvulkan.so.1 .vulkan/loader/
	touch $@

PYTHON ?= python3
BIN := .venv/bin
REPOSITORY ?= model_repository
RUN ?= runs/$(shell date +%Y%m%d-%H%M%S)
RUN := $(RUN)
BUNDLED := rankline/data/online-retail

# Your own log: make train-and-export DATA=events.csv [ITEMS=items.csv] [USERS=users.csv]
ifndef DATA
DATA := $(BUNDLED)/events.csv.xz
ITEMS ?= $(BUNDLED)/items.csv.xz
USERS ?= $(BUNDLED)/users.csv.xz
endif
# Recipes read these from the environment, so the shell takes any path as plain text.
export DATA ITEMS USERS RUN REPOSITORY
# Installing compiles nothing, so without this each new process would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs train-and-export serve load-test benchmark gpu-check gpu-wheels

demo: .venv/installed
	$(BIN)/rankline demo $(ARGS)

test: .venv/installed-dev $(if $(shell command -v micromamba),build/tools/installed)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -rfEs $(ARGS)

lint: .venv/installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor fails it. `python docs/generate.py` rewrites the generated pages.
docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

train-and-export: .venv/installed
	$(BIN)/rankline train "$$DATA" --out "$$RUN" $(if $(ITEMS),--items "$$ITEMS") $(if $(USERS),--users "$$USERS") $(ARGS)
	$(BIN)/rankline export "$$RUN" --repository "$$REPOSITORY"

serve: .venv/installed
	$(BIN)/rankline serve --repository "$$REPOSITORY" $(ARGS)

load-test: .venv/installed-dev
	$(BIN)/python -m benchmarks.load_test $(ARGS)

benchmark: .venv/installed-dev build/bentoml/installed build/released/installed
	$(BIN)/python -m benchmarks.serving $(ARGS)

# It uses the machine's own Python, with its torch and triton.
gpu-check: $(if $(wildcard build/gpu-wheels/part-*),build/gpu-site/installed)
	PYTHONPATH=$(subst $(SPACE),:,$(abspath $(GPU_PATHS))) $(PYTHON) -m benchmarks.gpu_check $(ARGS)

# For a machine with no package index. Run it where there is one, and copy build/gpu-wheels there.
gpu-wheels: .venv/installed
	rm -rf build/gpu-wheels && mkdir -p build/gpu-wheels/all
	$(BIN)/python docker/requirements.py gpu-check > build/gpu-wheels/all/requirements.txt
	$(BIN)/python -m pip download --quiet --dest build/gpu-wheels/all --only-binary=:all: \
		--python-version $(GPU_PYTHON) $(GPU_PLATFORMS) -c constraints.txt \
		-r build/gpu-wheels/all/requirements.txt $(ARGS)
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/gpu-wheels/all .
	cd build/gpu-wheels && tar -c -C all . | split -d -b 55000000 - part- && rm -r all

build/gpu-site/installed: $(wildcard build/gpu-wheels/part-*)
	rm -rf $(@D) && mkdir -p $(@D)/wheels && cat $^ | tar -x -C $(@D)/wheels
	$(PYTHON) $(INSTALL) --no-index --no-deps --target $(@D) $(@D)/wheels/*.whl
	rm -r $(@D)/wheels && touch $@

GPU_PYTHON ?= 3.12
GPU_PATHS := . client contract kernels releases server training build/gpu-site
GPU_PLATFORMS := $(foreach glibc,5 12 17 24 26 27 28 31 34 35,--platform manylinux_2_$(glibc)_x86_64) \
	--platform manylinux2014_x86_64 --platform linux_x86_64
SPACE := $(subst ,, )
INSTALL = -m pip install --quiet --disable-pip-version-check --no-compile
# Triton's wheel needs glibc 2.35, and no marker in pyproject.toml can ask for that.
NEW_GLIBC = $(shell getconf GNU_LIBC_VERSION 2>/dev/null | awk -F '[ .]' '$$2 > 2 || $$3 >= 35')
COMMA := ,

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) -c constraints.txt -e '.$(if $(NEW_GLIBC),[triton-server])'
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) -c constraints.txt -e '.[dev$(if $(NEW_GLIBC),$(COMMA)triton-server)]'
	$(BIN)/python $(INSTALL) -c constraints.txt --no-deps "torchrec; sys_platform == 'linux'"
	touch $@ .venv/installed

# The peer has an environment of its own, with the same PyTorch.
build/rectools/installed:
	$(PYTHON) -m venv build/rectools
	build/rectools/bin/python $(INSTALL) $(shell grep '^torch==' constraints.txt) 'rectools[torch]==0.19.*'
	touch $@

build/bentoml/installed:
	$(PYTHON) -m venv build/bentoml
	build/bentoml/bin/python $(INSTALL) -c constraints.txt 'bentoml==1.4.*' 'numpy<2' onnxruntime uvloop httptools
	touch $@

# The first release, which the serving benchmark runs in this environment.
build/released/installed:
	mkdir -p $(@D) && git archive 24e68d0 | tar -x -C $(@D)
	touch $@

# Tests run these servers for real, and check the Compose files and the chart.
# They skip without the programs.
PROGRAMS := redis-server nginx postgres mysqld weed docker-compose helm kube-apiserver etcd
PACKAGES := redis-server nginx postgresql mysql-server seaweedfs docker-compose \
	kubernetes-helm kubernetes-server etcd
build/tools/installed:
	@(for each in $(PROGRAMS); do command -v $$each || exit; done) >/dev/null || \
		micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" -c conda-forge $(PACKAGES)
	mkdir -p $(@D) && touch $@

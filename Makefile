PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PATCHSET := PYTHONPATH=utils $(BIN)/python -m patchset
# One thread per worker: the models are tiny, and there is one worker per core.
PYTEST := RUN_SLOW=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
SIDE_BY_SIDE := --jobs 2 --output-sync --no-print-directory test-simulated test-native
GPTQ_PACKAGES := gptqmodel defuser device-smi logbar protobuf pypcre threadpoolctl tokenicer
# With the folders, so that a deleted file counts as a change. `patches` alone would name the command.
SOURCES := setup.py pyproject.toml $(shell find patches/* src utils/patchset -not -path '*__pycache__*')

.PHONY: help demo test test-all test-simulated test-native quick sweep bench downstream gpu-report gpu-bundle quality tree patches prove pr
.PHONY: rebase rebase-continue rebase-abort install clean stock

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-16s %s\n", $$1, $$2}' Makefile

demo: install ## Run the five founding cases, and compare each with one GPU
	$(BIN)/python examples/demo.py

test: install stock ## Test the built wheel on four simulated GPUs, with matrices covered in pairs
	PAIRWISE=1 $(MAKE) $(SIDE_BY_SIDE) ONLY="and not long"

test-all: install stock build/triton ## The same with whole matrices, the tests of packaging and the other long ones
	PAIRWISE=0 $(MAKE) $(SIDE_BY_SIDE) ONLY=

test-simulated:
	$(PYTEST) --simulated-gpus 4 -m "not large_model and not downstream $(ONLY)"

# These start processes of their own and often wait, so one worker runs them beside the others.
test-native:
	$(PYTEST) --numprocesses 0 -m "native $(ONLY)"

quick: $(VENV)/.tools ## Run a sample of the tests against tree/, in under two minutes
	test -d tree || $(PATCHSET) tree
	PAIRWISE=1 PYTHONPATH=tree/src $(PYTEST) --simulated-gpus 4 -m "quick and not slow and not long and not downstream" --quiet

sweep: install ## Compare all architectures under each placement with one device; MODELS="llama t5" for some
	$(BIN)/pip install --quiet scipy # Inkling needs it; no test does
	PYTHONPATH=utils $(BIN)/python -m sweep $(MODELS)

bench: install stock ## Benchmark drafts against stock and a bare loop, then the net, serving and offloading; OPTIONS=--help
	PYTHONPATH=utils $(BIN)/python benchmarks/drafts.py $(OPTIONS)
	$(if $(OPTIONS),,$(BIN)/python benchmarks/defaults.py)
	$(if $(OPTIONS),,$(BIN)/python benchmarks/safety_net.py)
	$(if $(OPTIONS),,PYTHONPATH=utils $(BIN)/python benchmarks/serving.py)
	$(if $(OPTIONS),,PYTHONPATH=utils $(BIN)/python -m simulated_gpus 1 benchmarks/offloading.py)
	$(if $(OPTIONS),,PYTHONPATH=utils $(BIN)/python -m simulated_gpus 1 benchmarks/disk_memory.py)

downstream: install stock ## Run GPTQ and AWQ, train with TRL and PEFT, and run upstream's and accelerate's own tests of offloading
	$(BIN)/pip install --quiet trl optimum
	# GPT-QModel asks for a later torch than the pinned one, and so lies apart.
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/gptq $(GPTQ_PACKAGES)
	PYTHONPATH=build/gptq $(PYTEST) -p gptqmodel --simulated-gpus 4 tests/quantization -k "GPTQ or AWQ"
	$(PYTEST) --simulated-gpus 4 -m downstream tests/downstream
	PYTHONPATH=utils $(BIN)/python utils/accelerate_suite.py

gpu-report: install stock ## On real GPUs: check the simulator's rules, run the slow suite and short benchmarks; OPTIONS=--help
	PYTHONPATH=utils $(BIN)/python utils/gpu_report.py $(OPTIONS)

gpu-bundle: install stock ## Pack the report for a node with no network; OPTIONS="--python 3.12" for its Python
	PYTHONPATH=utils $(BIN)/python utils/gpu_bundle.py $(OPTIONS)

quality: install ## Run ruff and mypy; check the imports' direction, the patches' limits, tree/ and the no-split lists
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(PATCHSET) check
	USE_HUB_KERNELS=0 $(BIN)/python utils/check_no_split_modules.py

tree: $(VENV)/.tools ## Make tree/, upstream with one commit per patch, to edit in
	$(PATCHSET) tree

patches: $(VENV)/.tools ## Export the commits of tree/ to patches/
	$(PATCHSET) export

prove: install ## Run each patch's tests with and without it; PATCH=name for one
	$(PATCHSET) prove "$$PATCH"

pr: $(VENV)/.tools ## Write PATCH=name as a mailbox for upstream, with a draft description
	$(PATCHSET) pr "$$PATCH"

rebase: $(VENV)/.tools ## Move the pin and the patches to upstream's VERSION=x
	$(PATCHSET) rebase "$$VERSION"

rebase-continue: $(VENV)/.tools ## Go on with a rebase, once its conflict is settled
	$(PATCHSET) rebase-continue

rebase-abort: $(VENV)/.tools ## Give up a rebase
	$(PATCHSET) rebase-abort

install: $(VENV)/.wheel ## Build the wheel into dist/, and install it in .venv

clean: ## Delete .venv and all that was built, but not tree/
	rm -rf $(VENV) build dist *.egg-info

stock: $(VENV)/.tools
	$(PATCHSET) stock

# Apart from .venv, since torch and the quantization libraries take other paths when they can import it.
build/triton: | $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --target $@ triton

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

$(VENV)/.wheel: $(VENV)/.tools $(SOURCES)
	rm -rf dist
	PIP_COMPILE=0 $(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/pip install --quiet dist/*.whl
	touch $@

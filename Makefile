PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints/tested.txt
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests start hundreds of processes, each of which would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

# `make test-gpu PARTS="mesh batches"` runs only those files of tests/device.
PARTS ?= $(patsubst tests/device/test_%.py,%,$(wildcard tests/device/test_*.py))

.PHONY: test lint pytest test-simulated test-gpu test-slow test-integrations test-oldest test-newest docs demo sweep bench gpu-check

test: lint pytest test-simulated

pytest: $(VENV)/installed $(VENV)/minio
	$(PYTEST)

# The CUDA branches, with no GPU. Without a C++ compiler it says that it skips them, or fails if CI is set.
test-simulated: $(VENV)/installed
	$(PYTEST) --device simulated tests/device

# The same tests on a GPU machine's own packages: nothing is installed. One card is enough, and a part has under 8 minutes.
# pytest exits with 5 for a part that has nothing to run there.
test-gpu:
	@failed=; for part in $(PARTS); do \
		PYTHONPATH=plugin:patches:$$PYTHONPATH timeout 470 $(PYTHON) -m pytest --device cuda tests/device/test_$$part.py \
			|| [ $$? = 5 ] || failed="$$failed $$part"; \
	done; test -z "$$failed" || { echo "These parts failed:$$failed"; exit 1; }

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-slow: $(VENV)/installed $(VENV)/minio
	$(PYTEST) -m slow
	$(PYTEST) -m slow --device simulated tests/device

# Trainers whose pins conflict with ours get an environment each, from tests/trainers/NAME/requirements.txt.
TRAINERS ?= $(patsubst tests/trainers/%/requirements.txt,%,$(wildcard tests/trainers/*/requirements.txt))
PYTHON_axolotl ?= python3.12

test-integrations: $(VENV)/installed $(TRAINERS:%=.venv-%/trainer)
	$(PYTEST) -m "" tests/trainers
	for name in $(TRAINERS); do .venv-$$name/bin/pytest -m "" tests/trainers/$$name || exit; done

.venv-%/trainer: tests/trainers/%/requirements.txt setup.py
	$(or $(PYTHON_$*),$(PYTHON)) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet -r $< -e . pytest pytest-timeout
	touch $@

test-oldest test-newest: test-%:
	$(MAKE) pytest VENV=.venv-$* CONSTRAINTS=constraints/$*.txt

# The manual as a site. Its environment has only the extra "docs", without ringspan or torch.
docs: .venv-docs/mkdocs
	.venv-docs/bin/mkdocs build
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/site"

.venv-docs/mkdocs: setup.py constraints/tested.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet -c constraints/tested.txt $(shell sed -n 's/^DOCS = \[\(.*\)\].*/\1/p' setup.py | tr -d ,)
	touch $@

# The demo has ringspan as users get it: from a wheel, with no extras.
DEMO = .venv-demo/bin
FINETUNE = $(DEMO)/accelerate launch --config_file configs/torch.yaml examples/finetune.py \
	HuggingFaceTB/SmolLM2-135M outputs/python-docs.txt --seq-len 2048 --steps 4 --lr 1e-4

# Two ranks need two GPUs. With fewer, it runs on the CPU, and then on the simulated device if that can be built.
demo:
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install --quiet -c $(CONSTRAINTS) torch
	$(DEMO)/pip install --quiet -c $(CONSTRAINTS) .
	mkdir -p outputs
	$(DEMO)/python -X utf8 -c "from pydoc_data.topics import topics; print(*topics.values())" > outputs/python-docs.txt
	$(DEMO)/python -c "import torch; exit(torch.cuda.device_count() < 2)" || export CUDA_VISIBLE_DEVICES=; \
	$(FINETUNE) --output outputs/demo
	if $(DEMO)/python -m tests.simulated true; then \
		echo "Again on the simulated device, in bf16. Its times say nothing about a GPU."; \
		$(DEMO)/python -m tests.simulated $(FINETUNE) --output outputs/demo-simulated; \
	fi

sweep: $(VENV)/installed
	$(BIN)/python -m tests.sweep docs/supported-models.md

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.bench
	$(BIN)/python -m benchmarks.masks
	$(BIN)/python -m benchmarks.dynamic
	$(BIN)/python -m benchmarks.waits
	$(BIN)/python -m tests.simulated $(BIN)/python -m benchmarks.operators
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.dynamic_training
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.monitoring

# On a GPU machine's own torch and transformers: nothing is installed. ARGS may name parts and flags.
gpu-check:
	PYTHONPATH=plugin:patches $(PYTHON) -m ringspan check --report outputs/ringspan-check.json $(ARGS)

# torch comes first, because DeepSpeed's build looks for it.
$(VENV)/installed: setup.py $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) torch
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e ".[dev]"
	touch $@

# The S3 server for the tests of object storage. Without micromamba they take a `minio` from the PATH, or are skipped.
$(VENV)/minio: | $(VENV)/installed
	if command -v micromamba > /dev/null; then micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server; fi

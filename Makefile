PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: test lint test-slow demo sweep bench gpu-check

test: lint
	$(BIN)/pytest

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow

# Two ranks need two GPUs; with fewer, the demo runs on the CPU.
demo: $(VENV)/installed
	mkdir -p outputs
	$(BIN)/python -X utf8 -c "from pydoc_data.topics import topics; print(*topics.values())" > outputs/python-docs.txt
	$(BIN)/python -c "import torch; exit(torch.cuda.device_count() < 2)" || export CUDA_VISIBLE_DEVICES=; \
	$(BIN)/accelerate launch --config_file configs/torch.yaml examples/finetune.py \
		HuggingFaceTB/SmolLM2-135M outputs/python-docs.txt --seq-len 2048 --steps 8 --lr 1e-4 --output outputs/demo

sweep: $(VENV)/installed
	$(BIN)/python -m tests.sweep docs/models.md

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks.bench

# On a GPU machine's own torch and transformers: nothing is installed.
gpu-check:
	PYTHONPATH=plugin:patches $(PYTHON) -m benchmarks.gpu_check

# torch comes first, because DeepSpeed's build looks for it.
$(VENV)/installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
CAPTIONS ?= ../shared/data/coco-5k-captions
BIN := $(VENV)/bin

.PHONY: install demo test lint benchmarks gpu

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/tern demo

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/relevance.py $(CAPTIONS)
	$(BIN)/python benchmarks/scoring.py $(CAPTIONS)
	$(BIN)/python benchmarks/training.py $(CAPTIONS) --profile

gpu: $(VENV)/.dev $(VENV)/.benchmarks
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU.')"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/training.py $(CAPTIONS) --device cuda --rounds 20 --profile

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt -e .
	@# Only SPICE needs this model, so the rest goes on without it.
	-$(BIN)/python scripts/install_spacy_model.py
	touch $@

$(VENV)/.dev: $(VENV)/.installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/.benchmarks: $(VENV)/.installed
	$(BIN)/pip install --quiet -r requirements.txt -e ".[benchmarks]"
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS ?= .venv-peers
FLOORS ?= .venv-floors

.PHONY: install servers minio demo test test-cluster test-peers test-floors gpu-check bench lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# imagen-pytorch and denoising-diffusion-pytorch need torchvision, and so a torch that matches it.
$(PEERS)/.installed: pyproject.toml constraints.txt requirements-peers.txt
	$(PYTHON) -m venv $(PEERS)
	grep -v '^torch==' constraints.txt > $(PEERS)/constraints.txt
	$(PEERS)/bin/python -m pip install --constraint $(PEERS)/constraints.txt --requirement requirements-peers.txt --editable '.[s3]'
	touch $@

# The package itself is not installed here, since that would bring Ray.
$(FLOORS)/.installed: requirements-floors.txt
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/python -m pip install --requirement requirements-floors.txt
	touch $@

# The tests' servers, without which they skip: MinIO, a MinIO without conditional writes, and Azurite.
servers: minio
	test -x .tools/old-minio/bin/minio || micromamba create --yes --prefix "$(CURDIR)/.tools/old-minio" --channel conda-forge minio-server=2024.02.06.21.36.22
	test -x .tools/azurite/node_modules/.bin/azurite-blob || npm install --prefix .tools/azurite --ignore-scripts azurite@3.35.0

minio:
	test -x .tools/bin/minio || micromamba create --yes --prefix "$(CURDIR)/.tools" --channel conda-forge minio-server

demo: $(INSTALLED)
	$(BIN)/cascade demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-cluster: $(INSTALLED)
	$(BIN)/pytest tests/cluster $(ONLY:%=-m %)

test-peers: $(PEERS)/.installed
	$(PEERS)/bin/pytest tests/peers $(ONLY:%=-m %)

test-floors: $(FLOORS)/.installed
	PYTHONPATH="$(CURDIR)" $(FLOORS)/bin/pytest --numprocesses 2 --dist worksteal

# This uses $(PYTHON) as it is, and installs nothing. REHEARSE=1 runs it on the CPU.
gpu-check:
	CASCADE_REHEARSE_GPU=$(filter-out 0,$(REHEARSE)) $(PYTHON) -m tests.gpu.check

bench: $(INSTALLED) $(PEERS)/.installed minio
	$(BIN)/python -m benchmarks.speed --peers $(PEERS)/bin/python

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

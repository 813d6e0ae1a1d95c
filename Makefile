BIN := .venv/bin
UV := .uv/bin/uv --quiet
INSTALL := $(UV) pip install --python .venv --constraint requirements.txt --editable
# Installed modules are compiled on first import, and the bytecode is kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pytest docs gpu slurm lock

run: .venv/runtime.stamp
	$(BIN)/lightning run recipes/agl_low.yaml

# Side by side, since mypy and Sphinx each use one core.
test: .venv/development.stamp
	@$(MAKE) --no-print-directory --jobs 3 lint docs pytest

lint: .venv/development.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

pytest: .venv/development.stamp
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# Every warning is an error, such as that of a link to a missing page or heading.
docs: .venv/docs.stamp
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/site
	@echo "Open build/site/index.html"

gpu: .venv/development.stamp
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/sarl_gpu.py
	$(BIN)/pytest tests/test_cuda.py tests/test_graphs.py tests/sarl/test_agent_graphs.py

slurm: .venv/development.stamp
	@command -v sbatch >/dev/null || { echo "Install SLURM first: apt install slurm-wlm"; exit 1; }
	$(BIN)/pytest -m slurm tests/cluster

lock: .uv/stamp
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version 3.14 --upgrade --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.txt

# Each stamp is written last, so an interrupted or failed step is repeated by the next `make`.
# pyenv's `python3` fails in this directory when it lacks the version in .python-version, hence the `cd`.
.uv/stamp:
	@cd / && python3 -m venv --clear "$(CURDIR)/.uv" || { echo "Install Python 3.14 with its venv module."; exit 1; }
	.uv/bin/python -m pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	touch $@

# uv finds or downloads the Python in .python-version. Any later one runs everything but Melting Pot.
.venv/runtime.stamp: .uv/stamp .python-version requirements.txt pyproject.toml setup.cfg
	@rm -rf .venv
	@$(UV) venv 2>/dev/null || $(UV) venv --python ">=3.14" --no-python-downloads 2>/dev/null \
		|| { echo "Install Python 3.14 or later, for example from https://www.python.org/downloads/"; exit 1; }
	$(INSTALL) .
	touch $@

.venv/docs.stamp: .venv/runtime.stamp
	$(INSTALL) '.[docs]'
	touch $@

.venv/development.stamp: .venv/docs.stamp
	$(INSTALL) '.[dev,marl]'
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15))' || $(BIN)/lightning setup meltingpot
	touch $@

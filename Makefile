PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-full lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install
	$(BIN)/snakemake --cores all

# The DFlash authors' package is also called dflash, so the tests run it from a folder of its own.
.venv/authors: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ dflash==0.1.0

# Only for its chat templates.
.venv/trl: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ trl==1.20.0

# speculators and NeMo, with the transformers that they need, to save and to check drafters.
.venv/peers: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ speculators==0.9.0 nemo-automodel==0.7.0 \
		transformers==5.18.0 loguru pydantic-settings python-dotenv

.venv/peft: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ peft==0.22.0

.venv/modelopt: | .venv/installed
	$(BIN)/pip install --no-deps --target $@ nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 nvidia-ml-py scipy

.venv/trackers: | .venv/installed
	$(BIN)/pip install --constraint constraints.txt --target $@ wandb mlflow-skinny alembic

test: install .venv/authors
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not full'

test-full: install .venv/authors .venv/trl .venv/peers .venv/peft .venv/modelopt .venv/trackers
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check workflow

CONDA ?= $(or $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool)))),$(MAMBA_EXE),$(CONDA_EXE))
BIN := .conda/bin

.PHONY: env demo docs test test-plain

env: .conda/.installed

demo: env
	$(BIN)/uw-d2 demo

docs: env
	$(BIN)/mkdocs build --strict

test: env docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# The tests that need neither torch nor Detectron2, in a pip-only environment on the Python of .python-version.
test-plain:
	python$$(cat .python-version) -m venv --clear .venv-test
	.venv-test/bin/pip install --quiet --editable ".[test]"
	.venv-test/bin/pytest tests/annotations tests/enhance tests/media tests/review tests/structures tests/survey/test_sites.py tests/workflows/test_enhance.py

.conda/.created: environment.yml
	$(if $(CONDA),,$(error Detectron2 comes from conda-forge: install micromamba (https://mamba.readthedocs.io), mamba or conda, then run this again))
	rm -rf .conda
	"$(CONDA)" env create --yes --quiet --prefix ./.conda --file environment.yml
	touch $@

.conda/.installed: .conda/.created pyproject.toml setup.py
	$(BIN)/python -m pip install --quiet --root-user-action=ignore --editable ".[train,label,dev]"
	touch $@

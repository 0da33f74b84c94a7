PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-cluster test-gpu bench settings lint install

demo: $(INSTALLED)
	$(BIN)/wbgan demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

# Needs root on Debian or Ubuntu. The tests create and remove their own namespaces, mounts and Slurm.
test-cluster: $(INSTALLED)
	command -v ip && command -v munged && command -v slurmctld && command -v slurmd && command -v sbatch \
	  || { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes \
	       --no-install-recommends iproute2 munge slurmctld slurmd slurm-client; }
	$(BIN)/pytest -m cluster

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu tests/test_gpu.py

# The CPU measurements of docs/performance.md. benchmarks/gpu.py makes the GPU measurements.
bench: $(INSTALLED)
	test -e "$(IMAGES)" || { echo "Set IMAGES to a directory or zip of thousands of images of 128 px or more."; exit 1; }
	$(BIN)/python benchmarks/steps.py
	$(BIN)/python benchmarks/cli.py "$(IMAGES)"
	$(BIN)/python benchmarks/report.py
	$(BIN)/python benchmarks/transport.py "$(IMAGES)"
	$(BIN)/python benchmarks/evaluation.py "$(IMAGES)"

settings: $(INSTALLED)
	$(BIN)/python docs/generate_settings.py

# mypy and import-linter cannot follow `package-dir`, so they read the package as it is installed.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT \
	  && cp -R wbgan_dist pyproject.toml $$tree && cp -R data_tools $$tree/wbgan_dist && cd $$tree \
	  && $(CURDIR)/$(BIN)/mypy --cache-dir $(CURDIR)/.mypy_cache wbgan_dist \
	  && $(CURDIR)/$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The tests of examples/, which are too heavy for make test. The Makefile includes this file.

# Debian's Prometheus cannot discover Kubernetes nodes, so conda-forge's is tested too.
CONDA_PROMETHEUS := $(CACHE)/prometheus/bin/prometheus

.PHONY: test-prometheus test-slurm
test-prometheus: RUN = TestExamplePrometheus
test-prometheus: $(CONDA_PROMETHEUS)
test-slurm: RUN = TestExampleSlurm
test-prometheus test-slurm: bin/kelp test-tools
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -examples -prometheus '$(CONDA_PROMETHEUS)'

$(CONDA_PROMETHEUS):
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix '$(CACHE)/prometheus' --override-channels --channel conda-forge prometheus; \
	else \
		echo "micromamba is not installed, so conda-forge's Prometheus is not tested" >&2; \
	fi

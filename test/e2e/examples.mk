# The tests of examples/, which are too heavy for make test. The Makefile includes this file.

# Debian's Prometheus cannot discover Kubernetes nodes, so conda-forge's is tested too.
CONDA_PROMETHEUS := $(CACHE)/prometheus/bin/prometheus

.PHONY: test-prometheus test-slurm test-mpi
test-prometheus: RUN = TestExamplePrometheus
test-prometheus: $(CONDA_PROMETHEUS)
test-slurm: RUN = TestExampleSlurm
test-mpi: RUN = TestExampleMPI
test-prometheus test-slurm test-mpi: bin/kelp test-tools
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -examples -prometheus '$(CONDA_PROMETHEUS)'

# kubernetes-mixin is cloned, unless MIXIN names a folder that has it.
MIXIN_COMMIT := aa38e2bfa7ea6ec6870420b483046afe790a6411
MIXIN ?= $(CACHE)/kubernetes-mixin-$(MIXIN_COMMIT)

.PHONY: test-dashboards
test-dashboards: RUN = TestDashboards
test-dashboards: TEST_PACKAGES += jsonnet
test-dashboards: bin/kelp test-tools $(CONDA_PROMETHEUS) $(CACHE)/bin/kube-state-metrics $(MIXIN)/mixin.libsonnet
	$(GO_TEST) -timeout 30m -tags $(E2E_TAGS) -v ./test/e2e -examples -prometheus '$(CONDA_PROMETHEUS)' -mixin '$(abspath $(MIXIN))'

$(CACHE)/bin/kube-state-metrics: FORCE
	@$(call go_tool,test/tools/kube-state-metrics,k8s.io/kube-state-metrics/v2)

$(MIXIN)/mixin.libsonnet:
	git init --quiet '$(@D)'
	git -C '$(@D)' fetch --quiet --depth 1 https://github.com/kubernetes-monitoring/kubernetes-mixin $(MIXIN_COMMIT)
	git -C '$(@D)' checkout --quiet FETCH_HEAD

$(CONDA_PROMETHEUS):
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix '$(CACHE)/prometheus' --override-channels --channel conda-forge prometheus; \
	else \
		echo "micromamba is not installed, so conda-forge's Prometheus is not tested" >&2; \
	fi

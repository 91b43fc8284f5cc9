# Upstream's suites. docs/conformance.md describes the targets and their variables.

UPSTREAM := test/conformance/upstream
SUITE_BIN := build/conformance
SUITE ?= conformance

# The tests mostly wait, so compiling them unoptimized is the quicker way.
SUITE_FLAGS := -C $(UPSTREAM) '-gcflags=k8s.io/kubernetes/test/e2e...=-dwarf=false -N -l'

$(SUITE_BIN)/e2e.test: package = k8s.io/kubernetes/test/e2e
$(SUITE_BIN)/e2e_node.test: package = k8s.io/kubernetes/test/e2e_node
$(SUITE_BIN)/critest.test: package = sigs.k8s.io/cri-tools/cmd/critest
$(SUITE_BIN)/ginkgo: package = github.com/onsi/ginkgo/v2/ginkgo
$(SUITE_BIN)/agnhost: package = k8s.io/kubernetes/test/images/agnhost
$(SUITE_BIN)/nonewprivs: package = k8s.io/kubernetes/test/images/nonewprivs
$(SUITE_BIN)/sample-apiserver: package = k8s.io/sample-apiserver
$(SUITE_BIN)/etcd: package = go.etcd.io/etcd/server/v3
$(SUITE_BIN)/regression-issue-74839: package = k8s.io/kubernetes/test/images/regression-issue-74839
$(SUITE_BIN)/dra-test-driver: package = k8s.io/kubernetes/test/e2e/dra/test-driver

OWN_PROGRAMS := $(addprefix $(SUITE_BIN)/,$(notdir $(wildcard test/conformance/programs/*)))
$(OWN_PROGRAMS): $(SUITE_BIN)/%: FORCE
	go build -ldflags '-s -w' -o $@ ./test/conformance/programs/$*

$(SUITE_BIN)/%: $(UPSTREAM)/go.mod
	go $(if $(filter %.test,$@),test $(SUITE_FLAGS) -c -vet=off,build $(SUITE_FLAGS)) -ldflags '-s -w $(KUBE_LDFLAGS)' -o '$(CURDIR)/$@' $(package)
	@touch $@

$(SUITE_BIN)/pause: $(PAYLOAD)/bin/pause
	@mkdir -p $(@D)
	cp $< $@

slice_programs := e2e.test agnhost
image_programs := agnhost nonewprivs sample-apiserver etcd
kubelet_programs := e2e_node.test $(image_programs)
wider_programs := e2e.test $(image_programs) regression-issue-74839 coredns hostpathplugin
cri_programs := critest.test nonewprivs
gateway_programs := gateway.test echo-basic coredns
suite_programs = $(addprefix $(SUITE_BIN)/,$(if $(filter-out gateway,$(1)),ginkgo pause) $(or $($(1)_programs),e2e.test $(image_programs)))

run_suite = go run -exec '$(SUDO) $(WITH_TOOLS) $(GO_ENV)' ./test/conformance \
	-kubernetes "$$(go list -m -f '{{.Dir}}' k8s.io/kubernetes)"
resume = $(if $(filter-out 0,$(RESUME)),-resume)

.PHONY: conformance conformance-slice conformance-report test-drivers

conformance: bin/kelp test-packages $(TOOLS)/kubectl $(call suite_programs,$(SUITE))
	$(run_suite) -suite '$(SUITE)' $(if $(IDS),-ids '$(IDS)') $(if $(NODES),-nodes '$(NODES)') $(if $(PROCS),-procs '$(PROCS)') \
		$(if $(ISOLATION),-isolation '$(ISOLATION)') $(if $(SHARD),-shard '$(SHARD)') $(if $(RUN),-run '$(RUN)') $(if $(SKIP),-skip '$(SKIP)') $(resume)

conformance-slice: bin/kelp test-packages $(TOOLS)/kubectl $(call suite_programs,slice)
	$(run_suite) -suite slice

conformance-report:
	@$(run_suite) -report $(resume)

$(SUITE_BIN)/nvidia-cdi-hook:
	CGO_ENABLED=1 GOBIN='$(CURDIR)/$(@D)' go install github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-cdi-hook@v1.20.2

test-drivers: RUN = TestDrivers
test-drivers: bin/kelp test-tools $(addprefix $(SUITE_BIN)/,csi-driver dra-test-driver nvidia-cdi-hook)
	$(GO_TEST) -timeout 20m -tags $(E2E_TAGS) -v ./test/e2e -drivers '$(CURDIR)/$(SUITE_BIN)'

test-vm: $(SUITE_BIN)/e2e.test

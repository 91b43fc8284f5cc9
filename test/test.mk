# Tests and lint. The Makefile includes this file.

TEST_PACKAGES := iproute2 nftables uidmap skopeo zstd jq util-linux procps passt slirp4netns
TEST_PACKAGES += e2fsprogs podman crun rootlesskit bindfs fuse3 musl-tools curl postgresql-client squashfs-tools
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp
TOOLS := $(CACHE)/bin
export PATH := $(PATH):/usr/sbin:/sbin
WITH_TOOLS := env "PATH=$(TOOLS):$(PATH)"

# Tests are compiled as the developer and run as root, to make test hosts; kelp
# itself runs there as an ordinary user.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
GO_ENV = CGO_ENABLED=0 "GOFLAGS=$(GOFLAGS)" "GOMODCACHE=$(shell go env GOMODCACHE)"
GO_TEST = go test -vet=off -count=1 -exec '$(SUDO) $(WITH_TOOLS) $(GO_ENV)' $(if $(RUN),-run '$(RUN)')
# A -tags flag replaces the one in GOFLAGS.
TAGS := $(patsubst -tags=%,%,$(filter -tags=%,$(GOFLAGS)))
E2E_TAGS := $(TAGS),e2e
RACE_TAGS := $(TAGS),netgo,osusergo

.PHONY: test test-unit test-race test-e2e test-damage test-lost-host test-vm lint test-packages test-tools sync-tools

test: deps test-tools
	$(MAKE) test-e2e test-unit AS_ROOT=1

# Unit tests run as whoever calls make, and gotestsum lists those that were skipped,
# with the reasons. With AS_ROOT=1 they run as root, who may skip none.
AS_ROOT ?= $(if $(SUDO),,1)
UNIT_LOG := $(CURDIR)/build/unit.json
unit_test = mkdir -p $(dir $(UNIT_LOG)) && \
	'$(TOOLS)/gotestsum' --format standard-quiet --jsonfile '$(UNIT_LOG)' -- -vet=off -count=1 -timeout 20m \
		$(if $(AS_ROOT),-exec '$(SUDO) $(WITH_TOOLS) $(GO_ENV)') $(if $(RUN),-run '$(RUN)') $(1) \
	$(if $(AS_ROOT),&& if grep -q '"Action":"skip".*"Test":' '$(UNIT_LOG)'; then echo "root may skip no unit test" >&2; exit 1; fi)

test-unit: $(TOOLS)/gotestsum
	$(call unit_test,./...)
	cd gvisor && $(call unit_test,./...)

# The race detector compiles all that a test links a second time, which takes
# minutes for Kubernetes' API types, for etcd and for containerd. So a package is left
# out if its tests link a package that starts with one of these.
RACE_WITHOUT ?= k8s.io/api/ go.etcd.io/etcd/ github.com/containerd/containerd/v2/client
race_packages = go list -test -f '{{.ImportPath}} {{join .Deps " "}}' ./... | \
	grep -vF $(foreach prefix,$(RACE_WITHOUT),-e ' $(prefix)') | sed -n 's/^\([^ ]*\)\.test .*/\1/p'

# It needs cgo. The tags keep Go's own resolver and user database, which kelp is built with.
test-race: $(TOOLS)/gotestsum
	packages=$$($(race_packages)) && [ -n "$$packages" ] && export CGO_ENABLED=1 && \
		$(call unit_test,-race -tags $(RACE_TAGS) '-gcflags=k8s.io/...=-dwarf=false -N -l' $$packages)

test-e2e: bin/kelp $(TOOLS)/kubectl $(TOOLS)/helm
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -parallel 3 -v ./test/e2e

# make test tries only a few of these cases.
test-damage: RUN ?= TestDamagedFiles
test-damage: bin/kelp test-tools
	$(GO_TEST) -timeout 3h -tags $(E2E_TAGS) -v ./test/e2e -args -damage 0 -patience 2m $(if $(SEED),-damage-seed $(SEED))

test-lost-host: RUN ?= TestFirstHostIsLostForGood
test-lost-host: bin/kelp test-tools
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -args -lost-host

# Without KVM the guest is emulated, so this is no part of make test.
test-vm: TEST_PACKAGES += debootstrap openssh-client qemu-system-x86
test-vm: bin/kelp test-packages $(TOOLS)/kubectl
	$(GO_TEST) -timeout 6h -tags $(E2E_TAGS),vm -v ./test/vm $(if $(VM),-args $(VM))

# The linter's cache holds the paths of the checkout that filled it, and gives false reports in any other.
lint: export GOLANGCI_LINT_CACHE := $(CURDIR)/build/lint
lint: $(TOOLS)/golangci-lint
	@unformatted=$$(gofmt -l $$(git ls-files -co --exclude-standard '*.go')); \
		[ -z "$$unformatted" ] || { echo "run gofmt -w on:" $$unformatted >&2; exit 1; }
	go vet -tags $(E2E_TAGS),vm ./...
	$(WITH_TOOLS) golangci-lint run --build-tags $(E2E_TAGS),vm ./...
	cd gvisor && go vet ./... && $(WITH_TOOLS) golangci-lint run ./...

test-packages:
	@test/install-packages.sh '$(CACHE)/apt-updated' '$(TEST_PACKAGES)'

# All that ./test/e2e needs.
test-tools: test-packages $(TOOLS)/kubectl $(TOOLS)/helm

# Go leaves a tool alone if it is the one that this checkout pins.
go_tool = go build -C $(1) -ldflags '-s -w $(3)' -o '$@' $(2)
$(TOOLS)/kubectl: FORCE
	@$(call go_tool,.,k8s.io/kubernetes/cmd/kubectl,$(KUBE_LDFLAGS))
$(TOOLS)/helm: FORCE
	@$(call go_tool,test/tools/helm,helm.sh/helm/v4/cmd/helm)
$(TOOLS)/golangci-lint: FORCE
	@$(call go_tool,test/tools/checkers,github.com/golangci/golangci-lint/v2/cmd/golangci-lint)
$(TOOLS)/gotestsum: FORCE
	@$(call go_tool,test/tools/checkers,gotest.tools/gotestsum)

# After a change of go.mod, this gives these tools the same versions, unless they need later ones.
sync-tools:
	for tool in test/tools/helm test/tools/kube-state-metrics test/conformance/gateway; do \
		shared=$$({ go mod edit -print; go mod edit -C $$tool -print; } | awk '$$2 ~ /^v/ { print $$1 }' | sort | uniq -d) && \
		go mod edit -C $$tool $$(go list -m -f '-require={{.Path}}@{{(or .Replace .).Version}}' $$shared) && \
		go mod tidy -C $$tool || exit; \
	done

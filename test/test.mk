# Tests and lint. The Makefile includes this file.

TEST_PACKAGES := iproute2 nftables uidmap skopeo zstd jq util-linux passt slirp4netns
TEST_PACKAGES += podman crun rootlesskit bindfs fuse3
CONDA_PACKAGES := kubernetes-client=1.34 kubernetes-helm=4.2 golangci-lint=2.12
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp/tools
export PATH := $(PATH):/usr/sbin:/sbin
WITH_TOOLS := env "PATH=$(TOOLS)/bin:$(PATH)"

# Tests are compiled as the developer and run as root, to make test hosts; kelp
# itself runs there as an ordinary user.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
GO_ENV = CGO_ENABLED=0 "GOFLAGS=$(GOFLAGS)" "GOMODCACHE=$(shell go env GOMODCACHE)"
GO_TEST = go test -vet=off -count=1 -exec '$(SUDO) $(WITH_TOOLS) $(GO_ENV)' $(if $(RUN),-run '$(RUN)')
# A -tags flag replaces the one in GOFLAGS.
E2E_TAGS := $(patsubst -tags=%,%,$(filter -tags=%,$(GOFLAGS))),e2e

.PHONY: test test-unit test-e2e test-vm lint test-tools

test: deps test-tools
	$(MAKE) test-e2e test-unit

test-unit:
	$(GO_TEST) -timeout 20m ./...
	cd gvisor && $(GO_TEST) ./...

test-e2e: bin/kelp
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -parallel 3 -v ./test/e2e

# Without KVM the guest is emulated, so this is no part of make test.
test-vm: TEST_PACKAGES += debootstrap e2fsprogs openssh-client qemu-system-x86
test-vm: bin/kelp test-tools
	$(GO_TEST) -timeout 6h -tags $(E2E_TAGS),vm -v ./test/vm $(if $(VM),-args $(VM))

lint: test-tools
	@unformatted=$$(gofmt -l $$(git ls-files -co --exclude-standard '*.go')); \
		[ -z "$$unformatted" ] || { echo "run gofmt -w on:" $$unformatted >&2; exit 1; }
	go vet -tags $(E2E_TAGS),vm ./...
	$(WITH_TOOLS) golangci-lint run --build-tags $(E2E_TAGS),vm ./...
	cd gvisor && go vet ./... && $(WITH_TOOLS) golangci-lint run ./...

test-tools:
	@test/install-tools.sh '$(TOOLS)' '$(TEST_PACKAGES)' '$(CONDA_PACKAGES)'

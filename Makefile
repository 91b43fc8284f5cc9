# Build, test and lint share these, so that they share the build cache.
export CGO_ENABLED := 0
export GOFLAGS := -trimpath -buildvcs=false -tags=grpcnotrace -gcflags=all=-dwarf=false

module_version = $(shell awk '$$1 == "$(1)" { print $$2; exit }' go.mod)
KUBERNETES := $(call module_version,k8s.io/kubernetes)
CONTAINERD := $(call module_version,github.com/containerd/containerd/v2)
BUILDKIT := $(call module_version,github.com/moby/buildkit)
ETCD := $(call module_version,go.etcd.io/etcd/server/v3)
RUNC := $(call module_version,github.com/opencontainers/runc)
GVISOR := $(shell awk '$$1 == "gvisor.dev/gvisor" { print $$2; exit }' gvisor/go.mod)
VERSION ?= $(shell git describe --tags --always --abbrev=10 --dirty 2>/dev/null || echo unknown)

# Without these, Kubernetes calls itself v0.0.0.
kube_version = gitVersion=$(KUBERNETES) gitMajor=1 gitMinor=$(word 2,$(subst ., ,$(KUBERNETES))) gitTreeState=clean gitCommit=
KUBE_LDFLAGS := $(foreach package,k8s.io/component-base/version k8s.io/client-go/pkg/version,$(addprefix -X $(package).,$(kube_version))) \
	-X github.com/containerd/containerd/v2/version.Version=$(CONTAINERD) -X github.com/moby/buildkit/version.Version=$(BUILDKIT)
KELP_LDFLAGS = $(addprefix -X kelp/internal/sys/version.,Kelp=$(VERSION) Kubernetes=$(KUBERNETES) Containerd=$(CONTAINERD) Etcd=$(ETCD) Runc=$(RUNC) GVisor=$(GVISOR))

# make ARCH=arm64 builds bin/kelp-arm64 with Debian's cross compiler and packages.
HOST_ARCH := $(shell go env GOHOSTARCH)
ARCH := $(HOST_ARCH)
ifeq ($(ARCH),$(HOST_ARCH))
KELP := bin/kelp
BUILD := build
else
KELP := bin/kelp-$(ARCH)
BUILD := build/$(ARCH)
SYSROOT := $(CURDIR)/$(BUILD)/sysroot
TRIPLET := $(patsubst amd64,x86_64,$(patsubst arm64,aarch64,$(ARCH)))-linux-gnu
CC := $(TRIPLET)-gcc
CROSS_PACKAGES := gcc-$(subst _,-,$(TRIPLET)) libc6-dev-$(ARCH)-cross
# The compiler brings its own C library, and takes only libseccomp from SYSROOT.
# That path must reach neither Go's cache nor the build ID.
CROSS_ENV := PKG_CONFIG=true CPATH='$(SYSROOT)/seccomp'
CROSS_LDFLAGS := -buildid= -extldflags "-static $(SYSROOT)/seccomp/libseccomp.a"
endif

PAYLOAD := $(BUILD)/payload
# Go decides whether a program is out of date, and leaves it alone if not.
GO_PROGRAMS := $(addprefix $(PAYLOAD)/bin/,$(notdir $(wildcard cmd/kelp-*)))

$(KELP): $(BUILD)/kelp $(GO_PROGRAMS) $(addprefix $(PAYLOAD)/bin/,runc runsc kelp-shim-gvisor pause nft)
	@mkdir -p bin
	go run ./tools/inventory -licenses $(PAYLOAD)/licenses/go-modules $< $(PAYLOAD)
	go run ./tools/pack $< $(PAYLOAD) $@

$(BUILD)/kelp: FORCE
	@$(call go_build,./cmd/kelp,$(KELP_LDFLAGS))

$(GO_PROGRAMS): $(PAYLOAD)/bin/%: FORCE
	@$(call go_build,./cmd/$*,$(KUBE_LDFLAGS))

# gVisor needs older versions of containerd and the OCI types, so it has a Go
# module of its own.
$(PAYLOAD)/bin/runsc: FORCE
	@$(call go_build,gvisor.dev/gvisor/runsc,-X gvisor.dev/gvisor/runsc/version.version=$(GVISOR),gvisor)

$(PAYLOAD)/bin/kelp-shim-gvisor: FORCE
	@$(call go_build,./kelp-shim-gvisor,,gvisor)

# go build touches a program that is up to date; keep its time, so that the
# payload is packed again only after a change.
go_build = echo "go build $(1)"; mkdir -p $(@D) $(BUILD)/go && \
	GOARCH=$(ARCH) go build -C $(or $(3),.) -ldflags '-s -w $(2)' -o '$(CURDIR)/$(BUILD)/go/$(@F)' $(1) && \
	{ cmp -s $(BUILD)/go/$(@F) $@ || cp $(BUILD)/go/$(@F) $@; }

$(PAYLOAD)/bin/runc: go.mod $(SYSROOT) | check-deps
	GOARCH=$(ARCH) CC='$(CC)' $(CROSS_ENV) CGO_ENABLED=1 go build -tags 'seccomp urfave_cli_no_docs netgo osusergo' \
		-ldflags '-s -w -linkmode external -extldflags -static $(CROSS_LDFLAGS)' -o $@ github.com/opencontainers/runc
	@touch $@

$(PAYLOAD)/bin/pause: go.mod | check-deps
	@mkdir -p $(@D)
	go mod download k8s.io/kubernetes
	$(CC) -Os -static -s -DVERSION=$(KUBERNETES) -o $@ "$$(go list -m -f '{{.Dir}}' k8s.io/kubernetes)/build/pause/linux/pause.c"

$(PAYLOAD)/bin/nft: tools/carry.sh $(SYSROOT) | check-deps
	CC='$(CC)' tools/carry.sh $(PAYLOAD) $(SYSROOT)

ifdef SYSROOT
$(SYSROOT): tools/sysroot.sh | check-deps
	tools/sysroot.sh $(ARCH) $@ busybox-static nftables libseccomp-dev
	mkdir $@/seccomp && cp $@/usr/include/seccomp*.h $@/usr/lib/$(TRIPLET)/libseccomp.a $@/seccomp
endif

BUILD_PACKAGES := gcc libc6-dev pkg-config libseccomp-dev busybox-static nftables uidmap $(CROSS_PACKAGES)

.PHONY: deps check-deps clean FORCE
# deps installs the Debian or Ubuntu packages that the build needs.
deps:
	@if [ "$$(dpkg-query -W -f '$${db:Status-Status}\n' $(BUILD_PACKAGES) 2>&1 | sort -u)" != installed ]; then \
		command -v apt-get >/dev/null || { echo "install your distribution's: $(BUILD_PACKAGES)" >&2; exit 1; }; \
		sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); set -x; \
		$$sudo apt-get update -q && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(BUILD_PACKAGES); \
	fi

check-deps:
	@PATH=$$PATH:/usr/sbin:/sbin; { command -v $(CC) && command -v busybox && command -v nft && pkg-config --exists libseccomp; } >/dev/null || \
		{ echo "the build needs these packages; make deps$(if $(SYSROOT), ARCH=$(ARCH)) installs them: $(BUILD_PACKAGES)" >&2; exit 1; }

clean:
	rm -rf bin build dist

-include test/test.mk tools/dist.mk
-include test/*/*.mk bench/*.mk bench/*/*.mk

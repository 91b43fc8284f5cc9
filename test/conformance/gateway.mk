# Traefik, its chart and Gateway API's suite. The Makefile includes this file.

GATEWAY := test/conformance/gateway
TRAEFIK_VERSION := 3.7.1
TRAEFIK_CHART := github.com/traefik/traefik-helm-chart@v41.6.0+incompatible
TRAEFIK := $(CACHE)/traefik-$(TRAEFIK_VERSION)
# The program, and the two files that docs/ingress.md has its reader download.
TRAEFIK_FILES := traefik traefik-chart.tgz standard-install.yaml

$(TRAEFIK)/bin/traefik:
	@command -v micromamba >/dev/null || { echo "this needs micromamba, to get Traefik from conda-forge" >&2; exit 1; }
	micromamba create --yes --quiet --prefix '$(TRAEFIK)' --override-channels --channel conda-forge traefik=$(TRAEFIK_VERSION)

$(SUITE_BIN)/traefik: $(TRAEFIK)/bin/traefik
	@mkdir -p $(@D)
	ln -sf '$<' $@

$(SUITE_BIN)/traefik-chart.tgz: test/conformance/gateway.mk | $(TOOLS)/helm
	@mkdir -p $(@D)
	go mod download -C / $(TRAEFIK_CHART)
	'$(TOOLS)/helm' package --destination $@.d "$$(go env GOMODCACHE)/$(TRAEFIK_CHART)/traefik"
	mv $@.d/*.tgz $@ && rmdir $@.d

$(SUITE_BIN)/standard-install.yaml: $(GATEWAY)/go.mod
	@mkdir -p $(@D)
	go mod download -C $(GATEWAY) sigs.k8s.io/gateway-api
	awk 'FNR == 1 { print "---" } 1' "$$(go list -C $(GATEWAY) -m -f '{{.Dir}}' sigs.k8s.io/gateway-api)"/config/crd/standard/*.yaml >$@

$(SUITE_BIN)/gateway.test: FORCE
	go test -C $(GATEWAY) -c -vet=off -ldflags '-s -w' -o '$(CURDIR)/$@'

$(SUITE_BIN)/echo-basic: FORCE
	go build -C $(GATEWAY) -ldflags '-s -w' -o '$(CURDIR)/$@' sigs.k8s.io/gateway-api/conformance/echo-basic

ifeq ($(SUITE),gateway)
conformance: $(TOOLS)/helm $(addprefix $(SUITE_BIN)/,$(TRAEFIK_FILES))
endif

.PHONY: test-ingress
test-ingress: RUN = TestIngress
test-ingress: bin/kelp test-tools $(addprefix $(SUITE_BIN)/,$(TRAEFIK_FILES))
	$(GO_TEST) -timeout 30m -tags $(E2E_TAGS) -v ./test/e2e -traefik '$(CURDIR)/$(SUITE_BIN)'

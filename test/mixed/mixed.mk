# The test of joining an ordinary cluster. The Makefile includes this file.

FLANNEL := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp/flannel
FLANNEL_VERSION := v0.28.11

.PHONY: test-mixed
test-mixed: TEST_PACKAGES += openssl
test-mixed: bin/kelp test-tools bench-stock
	test/mixed/flannel.sh '$(FLANNEL)' $(FLANNEL_VERSION)
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v -run TestMixedCluster ./test/e2e -stock '$(STOCK)/bin:$(FLANNEL)/bin'

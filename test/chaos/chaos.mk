# The long tests of kelp's endurance and of a real controller; no part of make test.

.PHONY: test-chaos test-cluster-api

ROUNDS ?= 200
test-chaos: bin/kelp test-packages
	$(GO_TEST) -timeout 12h -tags $(E2E_TAGS) -v ./test/chaos -args -rounds $(ROUNDS) $(if $(SEED),-seed $(SEED))

test-cluster-api: RUN = TestClusterAPI
test-cluster-api: TEST_PACKAGES += openssl
test-cluster-api: bin/kelp test-tools
	examples/cluster-api/build.sh build/cluster-api
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -args -cluster-api '$(CURDIR)/build/cluster-api'

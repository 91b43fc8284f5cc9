# Power cuts; no part of make test.

.PHONY: test-power

CUTS ?= 100
test-power: RUN = TestPowerCuts
test-power: TEST_PACKAGES += e2fsprogs
test-power: bin/kelp test-packages
	$(GO_TEST) -timeout 12h -tags $(E2E_TAGS) -v ./test/chaos -args -cuts $(CUTS) $(if $(SEED),-seed $(SEED))

# Real services in every mode of isolation. The Makefile includes this file.

.PHONY: test-services
test-services: RUN = TestRealServicesKeepEveryRow
test-services: bin/kelp test-tools
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -every-mode

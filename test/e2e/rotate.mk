# kelp rotate on several hosts, with kills. The Makefile includes this file.

.PHONY: test-rotation
test-rotation: RUN ?= ^TestRotate
test-rotation: bin/kelp test-tools
	$(GO_TEST) -timeout 2h -tags $(E2E_TAGS) -parallel 1 -v ./test/e2e -args -rotation-kills $(or $(ROUNDS),12) -rotation-seed $(or $(SEED),1) -released '$(abspath $(RELEASED))'

# Other people's tools for building and deploying. The Makefile includes this file.

DEVLOOP := $(CACHE)/devloop

.PHONY: test-devloop
test-devloop: RUN = TestOtherToolsBuildAndDeploy
test-devloop: bin/kelp test-tools $(DEVLOOP)/bin/buildctl
	$(GO_TEST) -timeout 30m -tags $(E2E_TAGS) -v ./test/e2e -devloop '$(DEVLOOP)/bin'

$(DEVLOOP)/bin/ko:
	micromamba create --yes --quiet --prefix '$(DEVLOOP)' --override-channels --channel conda-forge ko tilt docker-buildx

# A copy of go.mod takes the few more modules that buildctl needs.
$(DEVLOOP)/bin/buildctl: | $(DEVLOOP)/bin/ko
	cp go.mod go.sum '$(DEVLOOP)'
	go build -mod=mod -modfile '$(DEVLOOP)/go.mod' -o '$@' github.com/moby/buildkit/cmd/buildctl

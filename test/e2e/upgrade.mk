# Upgrades from the released kelp; no part of make test.

.PHONY: test-upgrade

RELEASE ?= 73acef3
RELEASED := $(CACHE)/released/$(RELEASE)/kelp

test-upgrade: RUN ?= TestUpgrade
test-upgrade: bin/kelp test-tools $(RELEASED)
	$(GO_TEST) -timeout 90m -tags $(E2E_TAGS) -parallel 2 -v ./test/e2e -args -released '$(RELEASED)'

test-rotation: $(RELEASED)

# The release is built by its own Makefile, which gets none of this one's variables.
$(RELEASED):
	@git cat-file -e '$(RELEASE)^{commit}' || { echo "this needs the commit $(RELEASE); in a shallow clone, run git fetch --unshallow" >&2; exit 1; }
	rm -rf '$(@D)/source' && mkdir -p '$(@D)/source'
	git archive '$(RELEASE)' | tar -x -C '$(@D)/source'
	MAKEFLAGS= make -C '$(@D)/source' VERSION='$(RELEASE)' bin/kelp
	mv '$(@D)/source/bin/kelp' '$@'
	rm -rf '$(@D)/source'

# The test of a release. It builds the commit twice, so it is no part of make test.

DEBIAN_ROOT := $(CACHE)/debian-root
DIST_TEST := $(CURDIR)/build/test-dist

# The manual's commands use it, in make test too.
TEST_PACKAGES += curl

.PHONY: test-dist
test-dist: TEST_PACKAGES += debootstrap qemu-user
test-dist: test-packages $(DEBIAN_ROOT)
	@git diff --quiet HEAD || { echo "commit your changes first: a clone must build the same files" >&2; exit 1; }
	for arch in $(ARCHES); do $(MAKE) deps ARCH=$$arch || exit; done
	$(MAKE) dist
	rm -rf '$(DIST_TEST)' && mkdir '$(DIST_TEST)'
	clone=$$(mktemp -d) && trap 'rm -rf "$$clone"' EXIT && umask 077 && export TZ=Asia/Tokyo && \
		git clone --quiet 'file://$(CURDIR)' "$$clone" && \
		$(MAKE) -C "$$clone" install PREFIX='$(DIST_TEST)/prefix' && \
		$(MAKE) -C "$$clone" dist && cp "$$clone/dist/SHA256SUMS" '$(DIST_TEST)'
	$(GO_TEST) -timeout 30m -tags $(E2E_TAGS) -v ./test/dist -args -root '$(DEBIAN_ROOT)'

# debootstrap mounts /proc; in a namespace, no failure can leave it behind.
$(DEBIAN_ROOT): | test-packages
	$(SUDO) rm -rf '$@.partial'
	$(SUDO) unshare --mount --pid --fork --mount-proc debootstrap --variant=minbase bookworm '$@.partial' >/dev/null
	mv '$@.partial' '$@'

# Installing and releasing. The Makefile includes this file.

PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)
ARCHES ?= amd64 arm64
# The most that the file may weigh, in millions of bytes.
SIZE_BUDGET := 120
SOURCE_DATE_EPOCH ?= $(shell git log -1 --format=%ct 2>/dev/null || echo 0)
# The .deb's, as NAME <ADDRESS>. Like the date, it follows from the commit.
MAINTAINER ?= $(shell git log -1 --format='%an <%ae>' 2>/dev/null)

TO = $(DESTDIR)$(PREFIX)
# Below PREFIX. Nothing goes to share/kelp, which in ~/.local is kelp's state.
INSTALLED := bin/kelp share/doc/kelp share/man/man1/kelp.1 share/man/man1/kelp-*.1 \
	share/bash-completion/completions/kelp share/zsh/site-functions/_kelp share/fish/vendor_completions.d/kelp.fish

.PHONY: install uninstall dist package generate test-size

install: $(KELP) $(BUILD)/sbom.cdx.json build/share
	@rm -rf '$(TO)/share/doc/kelp'
	@for file in $$(cd build && find share -type f); do install -D -m 644 build/$$file '$(TO)'/$$file || exit; done
	@install -D -m 644 -t '$(TO)/share/doc/kelp' README.md CHANGELOG.md LICENSE $(BUILD)/sbom.cdx.json
	@find docs examples -type f -exec install -D -m 644 {} '$(TO)/share/doc/kelp/{}' ';'
	@install -D -m 644 -t '$(TO)/share/doc/kelp/licenses' $(PAYLOAD)/licenses/*
	install -D -m 755 $(KELP) '$(TO)/bin/kelp'
	@$(if $(DESTDIR)$(findstring :$(PREFIX)/bin:,:$(PATH):),,echo 'To run kelp by its name: export PATH="$(PREFIX)/bin:$$PATH"')

uninstall:
	cd '$(TO)' && rm -rf $(INSTALLED)

$(BUILD)/sbom.cdx.json: $(KELP)
	go run ./tools/inventory -sbom $@ -version '$(VERSION)' -time $(SOURCE_DATE_EPOCH) -file $(KELP) $(BUILD)/kelp $(PAYLOAD)

build/share: FORCE
	@rm -rf $@
	go run ./tools/manual -share $@ -version '$(VERSION)' -time $(SOURCE_DATE_EPOCH)

dist:
	rm -rf dist && mkdir dist
	for arch in $(ARCHES); do $(MAKE) package ARCH=$$arch || exit; done
	cd dist && LC_ALL=C sha256sum -- $$(LC_ALL=C ls) >SHA256SUMS

# Through the environment, a name may have quotes.
package: export MAINTAINER := $(MAINTAINER)
package:
	rm -rf $(BUILD)/root
	$(MAKE) test-size install DESTDIR=$(BUILD)/root PREFIX=/usr
	SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) tools/package.sh $(BUILD)/root '$(VERSION)' $(ARCH) dist

test: test-size
test-size: $(KELP)
	@size=$$(stat -c %s $(KELP)); echo "$(KELP) has $$size bytes, of a budget of $(SIZE_BUDGET) million"; \
		[ $$size -le $(SIZE_BUDGET)000000 ] || { echo "that is too large: see what grew with unzip -v $(KELP)" >&2; exit 1; }

# generate rewrites the reference and the schema from the types in internal/contract/config.
generate:
	go run ./tools/manual -docs docs

# Real programs that size themselves by their limits. The Makefile includes this file.

CONDA_JDK := $(CACHE)/openjdk

.PHONY: test-sizing
test-sizing: RUN = TestProgramsSizeThemselves
test-sizing: bin/kelp test-tools $(CONDA_JDK)/bin/javac
	$(GO_TEST) -timeout 45m -tags $(E2E_TAGS) -v ./test/e2e -jdk '$(CONDA_JDK)'

$(CONDA_JDK)/bin/javac:
	@command -v micromamba >/dev/null || { echo "make test-sizing needs micromamba, to get conda-forge's newest JDK" >&2; exit 1; }
	micromamba create --yes --quiet --prefix '$(CONDA_JDK)' --override-channels --channel conda-forge openjdk

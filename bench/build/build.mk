# The benchmark of a change's way to a running pod. The Makefile includes this file.

.PHONY: bench-build
bench-build: bin/kelp test-packages
	go build -o build/buildbench ./bench/build
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/buildbench $(ARGS)

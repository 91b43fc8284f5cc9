# The benchmark of a large cluster. The Makefile includes this file.

.PHONY: bench-scale
# ARGS='-pods 200 -services 1000' makes it shorter.
bench-scale: bin/kelp
	go build -o build/scalebench ./bench/scale
	$(SUDO) env "PATH=$(PATH)" build/scalebench $(ARGS)

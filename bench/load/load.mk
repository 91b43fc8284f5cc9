# The benchmark of image loads. The Makefile includes this file.

.PHONY: bench-load
# ARGS='-against FILE' compares with another build of kelp.
bench-load: bin/kelp
	go build -o build/loadbench ./bench/load
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/loadbench $(ARGS)

# The benchmark of pod starts. The Makefile includes this file.

.PHONY: bench-pods
# ARGS='-rounds 5' makes it shorter.
bench-pods: bin/kelp
	go build -o build/podbench ./bench/pods
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/podbench $(ARGS)

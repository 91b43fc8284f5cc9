# The benchmark of a growing cluster. The Makefile includes this file.

.PHONY: bench-nodes
# ARGS='-nodes 30' needs more memory and time.
bench-nodes: bin/kelp
	go build -o build/nodebench ./bench/nodes
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/nodebench $(ARGS)

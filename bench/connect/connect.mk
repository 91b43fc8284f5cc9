# The benchmark of kelp connect. The Makefile includes this file.

.PHONY: bench-connect
bench-connect: bin/kelp
	go build -o build/connectbench ./bench/connect
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/connectbench $(ARGS)

# The benchmark of what idle containers cost. The Makefile includes this file.

.PHONY: bench-idle
# ARGS='-window 20s' makes it shorter.
bench-idle: bin/kelp
	go build -o build/idlebench ./bench/idle
	$(SUDO) env "PATH=$(PATH)" build/idlebench $(ARGS)

# The benchmark of API calls beside busy pods. The Makefile includes this file.

.PHONY: bench-busy
# It runs at the usual priority, since priorities are what it measures.
bench-busy: bin/kelp
	go build -o build/busybench ./bench/busy
	$(SUDO) env "PATH=$(PATH)" build/busybench $(ARGS)

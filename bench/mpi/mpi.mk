# The MPI benchmark. The Makefile includes this file.

.PHONY: bench-mpi
bench-mpi: TEST_PACKAGES += openmpi-bin python3-mpi4py
bench-mpi: bin/kelp test-packages
	go build -o build/mpibench ./bench/mpi
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/mpibench $(ARGS)

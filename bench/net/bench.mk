# The network benchmark. The Makefile includes this file.

BENCH_PEERS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp/bench-peers

.PHONY: bench-net
# ARGS='-only UDP -contenders "kelp|pasta"' measures a part.
bench-net: bin/kelp
	bench/net/peers.sh '$(BENCH_PEERS)'
	go build -o build/netbench ./bench/net
	$(SUDO) env "PATH=$(PATH)" nice -n -20 build/netbench -peers '$(BENCH_PEERS)' $(ARGS)

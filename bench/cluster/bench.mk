# The benchmark against the stock stack. The Makefile includes this file.

STOCK := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp/bench-stock

.PHONY: bench-stock
bench-stock:
	bench/cluster/build.sh '$(STOCK)' '$(KUBE_LDFLAGS)'

.PHONY: bench bench-docs
# ARGS='-starts 5 -singles 100 -bursts 3' takes more samples; ARGS=-help lists the rest.
bench: bin/kelp bench-stock
	bench/net/peers.sh '$(BENCH_PEERS)'
	go build -o build/clusterbench ./bench/cluster
	$(SUDO) env "PATH=$(PATH)" STOCK='$(STOCK)' BENCH_PEERS='$(BENCH_PEERS)' build/clusterbench $(ARGS)

# Puts the last run into docs: its samples, its table and the README's chart.
bench-docs:
	go run ./bench/cluster publish '$(or $(FROM),build/bench.json)'

# The benchmark against the stock stack. The Makefile includes this file.

STOCK := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kelp/bench-stock

.PHONY: bench-stock
bench-stock:
	bench/cluster/build.sh '$(STOCK)' '$(KUBE_LDFLAGS)'

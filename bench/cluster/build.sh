#!/bin/sh
# Builds the stock stack into the folder $1: upstream's own commands, at the
# versions in go.mod, linked with the flags $2.
set -eu
mkdir -p "$1/bin"
# The commands import packages that kelp does not, so they get a copy of go.mod.
cp go.mod go.sum "$1"
build() { go build -mod=mod -modfile "$dir/go.mod" -ldflags "-s -w $ldflags" "$@"; }
dir=$1 ldflags=$2

build -o "$dir/bin/etcd" go.etcd.io/etcd/server/v3
for command in \
	k8s.io/kubernetes/cmd/kube-apiserver \
	k8s.io/kubernetes/cmd/kube-controller-manager \
	k8s.io/kubernetes/cmd/kube-scheduler \
	k8s.io/kubernetes/cmd/kubelet \
	k8s.io/kubernetes/cmd/kube-proxy \
	github.com/containerd/containerd/v2/cmd/containerd \
	github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2 \
	github.com/containernetworking/plugins/plugins/main/ptp \
	github.com/containernetworking/plugins/plugins/ipam/host-local \
	./bench/cluster/coredns \
	./bench/cluster/nocgroups; do
	build -o "$dir/bin/" "$command"
done

#!/bin/sh
# Builds flanneld, at the version $2, into the folder $1. It lacks two
# backends: tencentvpc needs that cloud's SDK, and udp needs cgo.
set -eu
mkdir -p "$1/bin"
cp go.mod go.sum "$1"
cd "$1"
# With kelp's versions of the modules that both use, most of it is compiled already.
pins=$(awk '$2 ~ /^v[0-9]/ && $1 !~ /^k8s.io/ { print "replace", $1, "=>", $1, $2 }' go.mod)
echo "$pins" >>go.mod
go mod edit -require "github.com/flannel-io/flannel@$2"
go mod download github.com/flannel-io/flannel
grep -Ev '/backend/(tencentvpc|udp)"' "$(go env GOMODCACHE)/github.com/flannel-io/flannel@$2/main.go" >main.go
go build -mod=mod -ldflags '-s -w' -o bin/flanneld .

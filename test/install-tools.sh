#!/bin/sh
# Installs what the tests and the linter need, unless it is there already.
# Usage: install-tools.sh FOLDER 'DEBIAN PACKAGES' 'CONDA-FORGE PACKAGES'
set -eu
folder=$1 debian=$2 conda=$3

fail() {
	echo "$*" >&2
	exit 1
}

command -v apt-get >/dev/null || fail "the tests build their images from Debian's packages, so they need a Debian or Ubuntu machine"
sudo=
if [ "$(id -u)" != 0 ]; then
	sudo=sudo
	command -v sudo >/dev/null || fail "the tests need root, or sudo, to make their hosts and users"
fi

missing=
for package in $debian; do
	[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing="$missing $package"
done
# Images are built on first use, from whatever apt's lists name; old lists name
# files that the archive no longer has.
if [ -n "$missing" ] || [ -z "$(find "$folder.apt" -mtime -1 2>/dev/null)" ]; then
	$sudo apt-get update -q || echo "going on with the package lists as they are" >&2
	mkdir -p "$(dirname "$folder")"
	touch "$folder.apt"
fi
if [ -n "$missing" ]; then
	# shellcheck disable=SC2086 # a list of words
	$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $missing
fi

if [ "$(cat "$folder/.packages" 2>/dev/null)" = "$conda" ]; then
	exit
elif command -v micromamba >/dev/null; then
	# shellcheck disable=SC2086 # a list of words
	micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge $conda
	echo "$conda" >"$folder/.packages"
else
	for tool in kubectl helm golangci-lint; do
		command -v $tool >/dev/null || fail "install $tool, or install micromamba, with which make fetches: $conda"
	done
fi

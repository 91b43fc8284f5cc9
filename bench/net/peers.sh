#!/bin/sh
# Fetches the peers into the folder $1, and installs nothing: the newest pasta,
# slirp4netns and RootlessKit, and the pasta of Debian's stable release.
set -eu
mkdir -p "$1/bin"
cd "$1"
dir=$PWD
[ -e complete ] && exit

# unpack SUITE PACKAGE... unpacks Debian's packages, and their libraries, in ./SUITE.
unpack() {
	suite=$1
	shift
	mkdir -p apt/lists/partial apt/archives/partial
	: >apt/status
	echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $suite main" >apt/sources.list
	apt update
	apt install -y --download-only --no-install-recommends "$@"
	for deb in apt/archives/*.deb; do
		dpkg-deb -x "$deb" "$suite"
	done
	rm -r apt
}
apt() {
	apt-get -qq -o Dir::Etc::SourceList="$dir/apt/sources.list" -o Dir::Etc::SourceParts=- \
		-o Dir::State::Lists="$dir/apt/lists" -o Dir::State::status="$dir/apt/status" -o Dir::Cache="$dir/apt" \
		-o APT::Sandbox::User=root -o Debug::NoLocking=true "$@"
}

# wrap NAME SUITE PROGRAM runs a program with its suite's libraries. The folder may move.
wrap() {
	cat >"bin/$1" <<-EOF
		#!/bin/sh
		root=\$(dirname "\$0")/../$2
		lib=\$root/usr/lib/$(uname -m)-linux-gnu
		exec "\$lib"/ld-linux*.so.* --library-path "\$lib" --argv0 $1 "\$root/usr/bin/$3" "\$@"
	EOF
	chmod +x "bin/$1"
}

unpack sid passt slirp4netns
unpack trixie passt
# pasta would switch to this build by itself, but cannot find it through the loader.
if grep -qw avx2 /proc/cpuinfo; then pasta=passt.avx2; else pasta=passt; fi
wrap pasta sid $pasta
wrap pasta-stable trixie $pasta
wrap slirp4netns sid slirp4netns
GOBIN=$dir/bin go install github.com/rootless-containers/rootlesskit/v3/cmd/rootlesskit@latest
touch complete

#!/bin/sh
# Fetches the newest pasta, slirp4netns and RootlessKit into the folder $1, and
# installs nothing. The first two come from Debian unstable, with its libraries.
set -eu
mkdir -p "$1"
cd "$1"
dir=$PWD
[ -e done ] && exit

mkdir -p bin root apt/lists/partial apt/archives/partial
: >apt/status
echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian sid main' >apt/sources.list
apt() {
	apt-get -qq -o Dir::Etc::SourceList="$dir/apt/sources.list" -o Dir::Etc::SourceParts=- \
		-o Dir::State::Lists="$dir/apt/lists" -o Dir::State::status="$dir/apt/status" -o Dir::Cache="$dir/apt" \
		-o APT::Sandbox::User=root -o Debug::NoLocking=true "$@"
}
apt update
apt install -y --download-only --no-install-recommends passt slirp4netns
for deb in apt/archives/*.deb; do
	dpkg-deb -x "$deb" root
done
rm -r apt

# wrap NAME PROGRAM runs a program with the libraries beside it. The folder may move.
wrap() {
	cat >"bin/$1" <<-EOF
		#!/bin/sh
		root=\$(dirname "\$0")/../root
		lib=\$root/usr/lib/$(uname -m)-linux-gnu
		exec "\$lib"/ld-linux*.so.* --library-path "\$lib" --argv0 $1 "\$root/usr/bin/$2" "\$@"
	EOF
	chmod +x "bin/$1"
}
wrap slirp4netns slirp4netns
# pasta would switch to this build by itself, but cannot find it through the loader.
if grep -qw avx2 /proc/cpuinfo; then wrap pasta passt.avx2; else wrap pasta passt; fi

GOBIN=$dir/bin go install github.com/rootless-containers/rootlesskit/v3/cmd/rootlesskit@latest
touch done

#!/bin/sh
# Copies a distribution's busybox and nft into a payload folder, with the
# libraries that they need. Records the packages that they come from, and those
# that are linked into runc and pause, each with its licence.
# Usage: CC=COMPILER carry.sh PAYLOAD [ROOT], where ROOT is one from sysroot.sh.
set -eu
out=$1 root=${2:-}
rm -rf "$out/lib" "$out/licenses"
mkdir -p "$out/bin" "$out/lib" "$out/libexec" "$out/licenses"

fail() {
	echo "$*; run: make deps" >&2
	exit 1
}

# first NAME FOLDER... prints the first file of that name.
first() {
	name=$1
	shift
	for folder; do
		[ ! -e "$root$folder/$name" ] || { echo "$root$folder/$name" && return; }
	done
	fail "the build needs $name"
}

program() { first "$1" /usr/sbin /usr/bin /sbin /bin; }

triplet=$($CC -dumpmachine)
library() { first "$1" "/usr/lib/$triplet" "/lib/$triplet" /usr/lib64 /usr/lib; }

# ldd would have to run the file, which may be for another architecture.
needs() { LC_ALL=C readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p'; }

# credit FILE records the package of a file.
credit() {
	real=$(realpath "$1") base=
	[ -z "$root" ] || case $real in "$root"/*) base=$root real=${real#"$root"} ;; esac
	if command -v dpkg-query >/dev/null; then
		query() { dpkg-query --admindir "$base/var/lib/dpkg" "$@"; }
		# With a merged /usr, dpkg may know a file by either of its names.
		owner=$({ query -S "$real" || query -S "${real#/usr}"; } 2>/dev/null | tail -n 1 | sed 's/: .*//')
		cp "$base/usr/share/doc/${owner%:*}/copyright" "$out/licenses/${owner%:*}"
		query -W -f 'deb ${Package} ${Version} ${Architecture} ${source:Package}@${source:Version}\n' "$owner"
		# A package names the common licences, and leaves their text out.
		for common in $(grep -oh '/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$out/licenses/${owner%:*}"); do
			[ ! -e "$common" ] || cp "$common" "$out/licenses/"
		done
	elif command -v rpm >/dev/null; then
		rpm -qf --licensefiles "$real" | xargs -r cat >"$out/licenses/$(rpm -qf --qf '%{NAME}' "$real")"
		rpm -qf --qf 'rpm %{NAME} %{VERSION}-%{RELEASE} %{ARCH} %{SOURCERPM}\n' "$real"
	else
		echo "warning: found no licence for $1; do not pass this build on" >&2
	fi >>"$out/licenses/packages"
}

# carry FILE TO copies a file, and the libraries that it needs.
carry() (
	cp "$1" "$out/$2"
	credit "$1"
	for name in $(needs "$1"); do
		case $name in ld-*) to=lib/ld.so ;; *) to=lib/$name ;; esac
		file=$(library "$name")
		[ -e "$out/$to" ] || carry "$file" "$to"
	done
)

busybox=$(program busybox)
[ -z "$(needs "$busybox")" ] || fail "$busybox is not static"
carry "$busybox" bin/busybox
# No distribution has a static nft, so it comes with its own loader.
nft=$(program nft)
carry "$nft" libexec/nft

seccomp=$(library libseccomp.a)
for archive in "$seccomp" "$($CC -print-file-name=libc.a)" "$($CC -print-libgcc-file-name)"; do
	credit "$archive"
done
LC_ALL=C sort -u -o "$out/licenses/packages" "$out/licenses/packages"

wrapper() {
	printf '#!/bin/sh\nexec %s "$@"\n' "$2" >"$out/bin/$1"
	chmod 755 "$out/bin/$1"
}
wrapper kubectl "/kelp/payload/bin/kelp-kube kubectl"
wrapper nft "/kelp/payload/bin/kelp-nft /kelp/payload/lib/ld.so --library-path /kelp/payload/lib /kelp/payload/libexec/nft"

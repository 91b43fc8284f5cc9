package images

import (
	_ "embed"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

var (
	//go:embed server/main.go
	serverSource string
	//go:embed postgres-entrypoint.sh
	postgresEntrypoint string
	//go:embed nginx.conf
	nginxConf string
)

const pathVariable = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

var skeleton = []File{
	{Path: "/tmp/", Mode: 0o1777},
	{Path: "/root/", Mode: 0o700},
	{Path: "/run/"},
	{Path: "/var/run", Link: "/run"},
	{Path: "/etc/passwd", Content: `root:x:0:0:root:/root:/bin/sh
www-data:x:33:33::/var/www:/bin/false
postgres:x:999:999::/var/lib/postgresql:/bin/sh
nobody:x:65534:65534::/nonexistent:/bin/false
`},
	{Path: "/etc/group", Content: "root:x:0:\ntty:x:5:\nwww-data:x:33:\npostgres:x:999:\nnogroup:x:65534:\n"},
}

var busyboxLayer = Layer{Busybox: true, Files: skeleton}

var basePackages = []string{"base-files", "coreutils", "dash", "diffutils", "dpkg", "grep", "libc-bin", "sed", "util-linux"}

var debianLayer = Layer{Packages: basePackages, Files: skeleton}

// Toolbox is busybox. By default it idles, and ends at once on SIGTERM.
var Toolbox = Image{
	Name:   "toolbox:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{busyboxLayer},
}

var idle = []string{"sh", "-c", "trap 'exit 0' TERM; sleep 86400 & wait"}

// Server is the toolbox with the program in the folder server as its command.
var Server = Image{
	Name:   "server:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: []string{"server"}},
	Layers: []Layer{busyboxLayer, {Programs: map[string]string{"/bin/server": serverSource}}},
}

// Debian is a small Debian with dpkg. It idles like Toolbox.
var Debian = Image{
	Name:   "debian:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{debianLayer},
}

// Apt is Debian with apt-get, no sources, and the user app. It is no part of All.
var Apt = Image{
	Name:   "apt:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: idle},
	Layers: []Layer{debianLayer, {
		Packages: []string{"apt", "findutils"}, Over: basePackages, Except: []string{"*perl*", "debconf", "usrmerge", "adduser", "passwd"},
		Files: []File{
			{Path: "/etc/passwd", Content: "root:x:0:0::/root:/bin/sh\n_apt:x:42:65534::/nonexistent:/bin/false\napp:x:1001:1002::/home/app:/bin/sh\n"},
			{Path: "/etc/group", Content: "root:x:0:\nstaff:x:50:app\napp:x:1002:\nnogroup:x:65534:\n"},
			{Path: "/var/lib/dpkg/status"},
			{Path: "/home/app/", Owner: 1001},
			{Path: "/srv/base/", Owner: 999},
			{Path: "/srv/base/old", Content: "old\n", Owner: 999},
			{Path: "/srv/base/link", Link: "old", Owner: 999},
		},
	}},
}

// Nginx behaves as the usual image does: it starts as root, binds port 80,
// drops to another user, and logs through links to /dev/stdout and /dev/stderr.
// It serves /usr/share/nginx/html.
var Nginx = Image{
	Name:   "nginx:1",
	Config: oci.ImageConfig{Env: []string{pathVariable}, Cmd: []string{"nginx", "-g", "daemon off;"}, StopSignal: "SIGQUIT"},
	Layers: []Layer{debianLayer, {
		Packages: []string{"nginx"}, Over: basePackages,
		Except: []string{"debconf", "iproute2", "libbpf*", "libelf*", "*krb5*", "libtirpc*", "*perl*"},
	}, {Files: []File{
		{Path: "/etc/nginx/nginx.conf", Content: nginxConf},
		{Path: "/var/log/nginx/access.log", Link: "/dev/stdout"},
		{Path: "/var/log/nginx/error.log", Link: "/dev/stderr"},
	}}},
}

// Postgres behaves as the usual image does: it starts as root, takes over its
// data folder, and runs as user 999. It needs POSTGRES_PASSWORD.
var Postgres = Image{
	Name: "postgres:1",
	Config: oci.ImageConfig{
		Env:        []string{pathVariable, "PGDATA=/var/lib/postgresql/data"},
		Entrypoint: []string{"entrypoint.sh"}, StopSignal: "SIGINT",
		Volumes: map[string]struct{}{"/var/lib/postgresql/data": {}},
	},
	Layers: []Layer{debianLayer, {
		Packages: []string{"postgresql"}, Over: basePackages,
		Except: []string{"*perl*", "libllvm*", "libz3*", "locales", "libc-l10n", "debconf", "usrmerge", "postgresql*-common"},
	}, {Files: []File{
		{Path: "/usr/local/bin/entrypoint.sh", Content: postgresEntrypoint, Mode: 0o755},
		{Path: "/usr/local/bin/psql", Content: postgresTool, Mode: 0o755},
		{Path: "/usr/local/bin/pg_isready", Content: postgresTool, Mode: 0o755},
		{Path: "/var/lib/postgresql/", Owner: 999},
		{Path: "/var/lib/postgresql/data/", Owner: 999, Mode: 0o700},
		{Path: "/run/postgresql/", Owner: 999, Mode: 0o3777},
	}}},
}

// postgresTool stands in for Debian's wrapper, which needs Perl.
const postgresTool = "#!/bin/sh\nexec /usr/lib/postgresql/*/bin/\"${0##*/}\" \"$@\"\n"

// All is every image of the catalog.
var All = []Image{Toolbox, Server, Debian, Nginx, Postgres}

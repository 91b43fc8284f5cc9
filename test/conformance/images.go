package main

import (
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	oci "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/test/images"
)

// pushImages builds the images that the suite pulls, and fills the registry.
func (b *testbed) pushImages(ctx context.Context) error {
	k := &kitchen{ctx: ctx, programs: b.programs, sources: filepath.Join(b.kubernetes, "test", "images")}
	var all []images.Image
	switch b.suite.program {
	case critest:
		all = k.criImages()
	case gateway:
		all = k.gatewayImages()
	default:
		// The tags change with each version of Kubernetes.
		refs, err := b.command(ctx, string(b.suite.program), "--list-images").Output()
		if err != nil {
			return fmt.Errorf("list the suite's images: %w", err)
		}
		all = k.kubernetesImages(strings.Fields(string(refs)), b.suite.name)
	}
	if k.err != nil {
		return k.err
	}
	for _, im := range all {
		if err := b.registry.Push(ctx, im); err != nil {
			return err
		}
	}
	return nil
}

// kitchen makes recipes for upstream's images: the same programs and files as
// in their Dockerfiles, but on Debian's packages. err collects missing files.
type kitchen struct {
	ctx               context.Context
	programs, sources string
	err               error
}

func (k *kitchen) copy(source, to string, mode int64) images.File {
	f, err := images.Copy(source, to, mode)
	k.err = errors.Join(k.err, err)
	return f
}

func (k *kitchen) program(name, to string) images.File {
	return k.copy(filepath.Join(k.programs, name), to, 0o755)
}

func (k *kitchen) source(name, to string) images.File {
	return k.copy(filepath.Join(k.sources, name), to, 0o644)
}

// with returns the image with one more layer.
func with(im images.Image, files ...images.File) images.Image {
	im.Layers = append(slices.Clone(im.Layers), images.Layer{Files: files})
	return im
}

func named(im images.Image, name string) images.Image {
	im.Name = name
	return im
}

// distinct names an image, and gives it an ID that no other name has.
func distinct(im images.Image, name string) images.Image {
	im.Config.Labels = map[string]string{"name": name}
	return named(im, name)
}

func runAs(im images.Image, user string) images.Image {
	im.Config.User = user
	return im
}

func entering(im images.Image, entrypoint string, args ...string) images.Image {
	im.Config.Entrypoint, im.Config.Cmd = []string{entrypoint}, args
	return im
}

// kubernetesImages are those of the references that have a recipe. The slice
// needs only a few, and the wider suite some more.
func (k *kitchen) kubernetesImages(refs []string, suite string) []images.Image {
	agnhost := k.agnhost()
	recipes := map[string]images.Image{
		"pause":                   k.pause(),
		"e2e-test-images/agnhost": agnhost,
		"e2e-test-images/busybox": k.busybox(),
	}
	if suite == widerSuite {
		recipes["e2e-test-images/agnhost"] = with(agnhost, k.program("coredns", "/coredns"))
		recipes["e2e-test-images/regression-issue-74839"] = entering(with(k.busybox(), k.program("regression-issue-74839", "/server")), "/server")
		recipes["sig-storage/hostpathplugin"] = with(k.busybox(), k.program("hostpathplugin", "/hostpathplugin"))
		recipes["build-image/distroless-iptables"] = images.Image{Config: images.Toolbox.Config, Layers: append(networkTools(), images.Layer{
			Packages: []string{"conntrack"}, Over: []string{"libc6"},
		})}
	}
	if suite != sliceSuite {
		recipes["etcd"] = with(k.busybox(), k.program("etcd", "/usr/local/bin/etcd"))
		for name, im := range map[string]images.Image{
			"glibc-dns-testing": {Config: images.Toolbox.Config, Layers: networkTools()},
			"kitten":            k.pet(agnhost, "kitten"),
			"nautilus":          k.pet(agnhost, "nautilus"),
			"nginx":             nginx(),
			"nonewprivs":        k.noNewPrivs(),
			"nonroot":           runAs(k.busybox(), "1234"),
			"sample-apiserver":  entering(with(k.busybox(), k.program("sample-apiserver", "/sample-apiserver")), "/sample-apiserver"),
		} {
			recipes["e2e-test-images/"+name] = im
		}
	}
	var all []images.Image
	for _, ref := range refs {
		name := strings.TrimPrefix(ref, "registry.k8s.io/")
		repository, _, _ := strings.Cut(name, ":")
		if im, ok := recipes[repository]; ok {
			all = append(all, distinct(im, name))
		}
	}
	return all
}

// busybox has bash as the sh on its PATH, since the shell of Debian's older busybox
// drops variables with names such as data-1. Other tests expect the words of /bin/sh.
func (k *kitchen) busybox() images.Image {
	bash, err := images.Unpacked(k.ctx, "bash-static")
	k.err = errors.Join(k.err, err)
	im := with(images.Toolbox, k.copy(filepath.Join(bash, "bin/bash-static"), "/usr/bin/sh", 0o755),
		images.File{Path: "/usr/sbin/"}, images.File{Path: "/home/"}, nmeter("/usr/bin/sh"))
	im.Config.Cmd = []string{"sh"}
	return im
}

// nmeter is missing from Debian's busybox. The tests use it only for the time of day.
func nmeter(bash string) images.File {
	return images.File{Path: "/usr/bin/nmeter", Mode: 0o755, Content: "#!" + bash + `
now=$EPOCHREALTIME
TZ=UTC0 printf '%(%T)T.%s\n' "${now%.*}" "${now#*.}"
`}
}

func (k *kitchen) pause() images.Image {
	return entering(with(images.Image{Config: oci.ImageConfig{User: "65535:65535"}}, k.program("pause", "/pause")), "/pause")
}

// networkTools are the layers of a system with the tools that tests call.
func networkTools() []images.Layer {
	return slices.Concat(images.Toolbox.Layers, []images.Layer{{
		Packages: []string{"bash", "bind9-dnsutils", "coreutils", "curl", "iproute2", "libc-bin", "netcat-openbsd", "socat", "util-linux", "wget"},
		Except:   []string{"*perl*", "debconf", "dpkg", "usrmerge"},
	}, {Files: []images.File{
		// Debian's busybox shell would prefer its own nc, ip and wget.
		{Path: "/bin/sh", Link: "bash"},
		{Path: "/usr/bin/nc", Link: "/bin/nc.openbsd"},
		{Path: "/etc/nsswitch.conf", Content: "passwd: files\ngroup: files\nhosts: files dns\n"},
	}}})
}

// definedUser is a user with a group that only the image knows of.
func definedUser(name string) []images.File {
	return []images.File{
		{Path: "/etc/passwd", Content: "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n" + name + ":x:1000:1000::/home/" + name + ":/bin/sh\n"},
		{Path: "/etc/group", Content: "root:x:0:\nnogroup:x:65534:\n" + name + ":x:1000:\ngroup-defined-in-image:x:50000:" + name + "\n"},
	}
}

func (k *kitchen) agnhost() images.Image {
	im := with(images.Image{Config: images.Toolbox.Config, Layers: networkTools()}, k.program("agnhost", "/agnhost"))
	im = with(im, slices.Concat(definedUser("user-defined-in-image"), k.servedPause(), []images.File{
		{Path: "/agnhost-2", Link: "agnhost"},
		{Path: "/uploads/"},
		nmeter("/bin/bash"),
		k.source("agnhost/porter/localhost.crt", "/localhost.crt"),
		k.source("agnhost/porter/localhost.key", "/localhost.key"),
		// The tests of image volumes read this file, and look for these words.
		{Path: "/etc/os-release", Content: "NAME=\"Debian, in place of Alpine Linux\"\nID=debian\n"},
	})...)
	return entering(im, "/agnhost", "pause")
}

// servedPause is the image pause:testing, as agnhost's own registry stores it.
func (k *kitchen) servedPause() []images.File {
	dir, err := k.pause().Layout(k.ctx)
	var index oci.Index
	if err == nil {
		err = readJSON(filepath.Join(dir, oci.ImageIndexFile), &index)
	}
	if err != nil {
		k.err = errors.Join(k.err, err)
		return nil
	}
	const root = "/var/registry/pause"
	stored := func(kind string, d oci.Descriptor) images.File {
		hash := d.Digest.Encoded()
		return k.copy(filepath.Join(dir, "blobs", "sha256", hash), path.Join(root, kind, "sha256", hash[:2], hash, "data"), 0o644)
	}
	top := index.Manifests[0]
	var manifest oci.Manifest
	k.err = errors.Join(k.err, readJSON(filepath.Join(dir, "blobs", "sha256", top.Digest.Encoded()), &manifest))
	files := []images.File{{Path: root + "/manifests/testing", Content: top.Digest.String()}, stored("manifests", top)}
	for _, d := range append(manifest.Layers, manifest.Config) {
		files = append(files, stored("blobs", d))
	}
	return files
}

func (k *kitchen) pet(agnhost images.Image, name string) images.Image {
	im := with(agnhost, k.source(name+"/html/data.json", "/data.json"), k.source(name+"/html/"+name+".jpg", "/"+name+".jpg"))
	return entering(im, "/agnhost", "test-webserver")
}

func (k *kitchen) noNewPrivs() images.Image {
	im := with(k.busybox(), k.copy(filepath.Join(k.programs, "nonewprivs"), "/usr/local/bin/nnp", 0o6755))
	im.Config.Cmd = []string{"nnp"}
	return im
}

func nginx() images.Image {
	im := images.Nginx
	im.Layers = slices.Concat(images.Toolbox.Layers, im.Layers)
	// GNU's will not print a match in /proc/1/cmdline.
	return with(im, images.File{Path: "/usr/bin/grep", Link: "/bin/busybox"})
}

func httpd() images.Image {
	return with(entering(images.Image{Config: images.Toolbox.Config, Layers: slices.Concat(images.Toolbox.Layers, []images.Layer{{
		Packages: []string{"apache2-bin"}, Except: []string{"*perl*", "debconf", "dpkg", "libicu*"},
	}})}, "httpd", "-DFOREGROUND", "-f", "/etc/httpd.conf"),
		images.File{Path: "/usr/sbin/httpd", Link: "apache2"},
		images.File{Path: "/var/www/index.html", Content: "It works!\n"},
		images.File{Path: "/etc/httpd.conf", Content: `ServerRoot /usr/lib/apache2
LoadModule mpm_event_module modules/mod_mpm_event.so
LoadModule authz_core_module modules/mod_authz_core.so
LoadModule dir_module modules/mod_dir.so
ServerName localhost
Listen 80
User www-data
Group www-data
PidFile /run/httpd.pid
ErrorLog /proc/self/fd/2
DocumentRoot /var/www
`})
}

// criBusybox has the shell of Debian's dynamic busybox, since a test expects its
// words for a masked /bin/ls, and the pgrep and ipcs that this busybox lacks.
func (k *kitchen) criBusybox() images.Image {
	dynamic, err := images.Unpacked(k.ctx, "busybox")
	k.err = errors.Join(k.err, err)
	im := images.Toolbox
	im.Layers = append(slices.Clone(im.Layers), images.Layer{
		Packages: []string{"busybox", "procps", "util-linux"}, Except: []string{"*perl*", "dpkg", "init-system-helpers", "usrmerge"},
	})
	im.Config.Cmd = []string{"sh"}
	// The top of procps needs a terminal.
	return with(im, k.copy(filepath.Join(dynamic, "bin/busybox"), "/bin/ls", 0o755), images.File{Path: "/usr/bin/top", Link: "/bin/busybox"})
}

// criImages are the images that critest names in its source.
func (k *kitchen) criImages() []images.Image {
	const own, shared = "k8s-staging-cri-tools/", "e2e-test-images/"
	all := []images.Image{
		named(k.pause(), "pause:3.9"),
		named(k.criBusybox(), shared+"busybox:1.29-2"),
		named(httpd(), shared+"httpd:2.4.39-4"),
		named(nginx(), shared+"nginx:1.14-2"),
		named(k.noNewPrivs(), shared+"nonewprivs:1.3"),
		named(with(nginx(), images.File{
			Path: "/etc/nginx/nginx.conf", Content: "user www-data;\nevents {}\nhttp { server { listen 12003; root /usr/share/nginx/html; } }\n",
		}), own+"hostnet-nginx-"+runtime.GOARCH+":latest"),
		named(runAs(with(k.busybox(), definedUser("default-user")...), "1000"), own+"test-image-predefined-group:latest"),
	}
	for name, user := range map[string]string{"uid": "1002", "username": "www-data", "uid-group": "1003:1004", "username-group": "www-data:1004"} {
		all = append(all, named(runAs(k.busybox(), user), own+"test-image-user-"+name+":latest"))
	}
	// Each of these differs by one empty file, so the last three are one image.
	for name, file := range map[string]string{
		"1:latest": "test-image-1", "2:latest": "test-image-2", "3:latest": "test-image-3", "latest:latest": "test-image-latest",
		"tag:test": "test", "tag:all": "all", "tags:1": "same-image", "tags:2": "same-image", "tags:3": "same-image",
	} {
		all = append(all, named(with(k.busybox(), images.File{Path: "/" + file}), own+"test-image-"+name))
	}
	return all
}

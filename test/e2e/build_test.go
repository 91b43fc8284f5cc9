//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// output runs a command in an image on a node, and returns what it prints.
func (s terminal) output(node, image, command string) string {
	s.t.Helper()
	s.createPod("output", fmt.Sprintf("nodeName: %s\nrestartPolicy: Never\ncontainers: [{name: c, image: %q, command: [sh, -ec, %q]}]", node, image, command))
	phase := s.eventually("kubectl get pod output -o jsonpath={.status.phase} | grep -E 'Succeeded|Failed'")
	out := s.run("kubectl logs output; kubectl delete pod output >/dev/null")
	if phase != "Succeeded" {
		fatalf(s.t, "%s in %s failed:\n%s", command, image, out)
	}
	return out
}

// wantOutput checks all that output returns.
func (s terminal) wantOutput(node, image, command, want string) {
	s.t.Helper()
	if got := s.output(node, image, command); got != want {
		fatalf(s.t, "%s in %s on %s printed\n%s\nwant\n%s", command, image, node, got, want)
	}
}

const appDockerfile = `# syntax=docker/dockerfile:1
ARG BASE=localhost/base:1
FROM $PRIVATE/toolbox:1 AS fetch
RUN wget -qO /fetched http://web.default.svc.cluster.local:8080 && ping -c 1 localhost && test -d /sys/class/net/eth0
FROM $BASE AS app
COPY --from=fetch /fetched /
RUN --mount=type=cache,target=/cache echo run >>/cache/runs && grep -c . /cache/runs >/runs
RUN --mount=type=secret,id=key --mount=type=secret,id=pin,env=PIN test "$(tr a-z A-Z </run/secrets/key) $PIN" = "OPEN-SESAME 1234"
COPY . /app
ARG WORD=none
RUN echo "$WORD" >/word
FROM app AS broken
RUN printf 'what went \033]0;title\007wrong\n'; exit 3
`

func TestBuildFromSourceToPod(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2", config: "  hostCredentials: true\n", prepare: terminal.dockerLogin})
	s = s.with("PIN=1234", "BUILD=kelp build --secret id=key,src=key --secret id=pin,env=PIN --target app")
	s.equals("ls "+stateDir+"/payloads/*/bin | grep -c builder || true", "0")
	s.saveImage(images.DockerArchive, "localhost/base:1", "base.tar")
	s.run("kelp image load base.tar; printf open-sesame >key")
	s.startPod("web", "localhost/base:1")
	s.run("kubectl expose pod web --port 8080")
	s.eventually("kubectl exec web -- wget -qO- http://web:8080")
	s.write("app/Dockerfile", strings.ReplaceAll(appDockerfile, "$PRIVATE", reg.Private))
	s.write("app/.dockerignore", "\ufeff# comment\r\n*.env\r\n")
	s.write("app/page", "one")
	s.write("app/private.env", "not-for-the-node")

	s.step("every node has the image at once", func(s terminal) {
		s.equals("$BUILD -t app:1 --build-arg WORD='a $b' app", "docker.io/library/app:1")
		for _, node := range []string{"kelp", "kelp-2"} {
			s.wantOutput(node, "app:1", "test -s /fetched; echo $(cat /word /runs /app/page) $(ls /app)", "a $b 1 one Dockerfile page")
		}
		admin(s).equals("grep -rlF -e not-for-the-node -e open-sesame "+s.Path(nodeDir)+"/data || test $? = 1", "")
	})
	s.step("a change reruns only its steps", func(s terminal) {
		s.write("app/page", "two")
		s.prints("$BUILD -t app:1 app 2>&1", "CACHED", "[app 5/6] COPY . /app")
		s.wantOutput("kelp-2", "app:1", "cat /runs /app/page", "1\ntwo")
		s.run("sed -i 's/echo run/echo again/' app/Dockerfile; $BUILD -t app:1 app")
		s.wantOutput("kelp", "app:1", "cat /runs", "2")
		s.neverSays("$BUILD --no-cache -t app:1 app 2>&1 | grep -A 1 'RUN echo'", "CACHED")
	})
	s.step("faults", func(s terminal) {
		before := s.run("kelp image list")
		if r := s.fails("$BUILD --target broken -t app:1 app", "what went ]0;titlewrong", "app/Dockerfile:13", "exit code: 3"); r.code != 1 || strings.ContainsRune(r.stderr, '\033') {
			fatalf(s.t, "%v", r)
		}
		s.fails(`printf 'FROM app:1\nCOPPY a b\n' >bad; kelp build -t app:1 -f bad app`, "bad:2", "COPPY")
		s.fails(`printf 'FROM app:1\n\nCOPY private.env /\n' | kelp build -t app:1 -f - app`, "standard input:3", "private.env")
		s.fails(`printf 'FROM $0/absent:1\n' | sed "s/.0/`+reg.TLS+`/" | kelp build -t app:1 -f - app`, "standard input:1", "not found")
		s.fails(`mkdir devices; tar -C / -cf devices/root.tar dev/null; printf 'FROM scratch\nADD root.tar /' | kelp build -f - devices`, "standard input:2", "device")
		s.fails("kelp build absent", "absent")
		s.fails("mkdir empty; kelp build empty", "empty/Dockerfile")
		s.fails(": >empty/Dockerfile; kelp build empty", "empty/Dockerfile: the Dockerfile cannot be empty")
		s.fails(`mkdir locked; echo text >locked/page; chmod 0 locked/page; printf 'FROM scratch\nCOPY . /' | kelp build -f - locked`, "page: permission denied")
		s.run(`chmod 644 locked/page; printf 'FROM app:1\nCOPY page /\nRUN grep text /page' | kelp build -f - locked; kelp image rm localhost/locked`)
		s.fails("$BUILD --target absent app", "absent")
		s.fails(`echo 'FROM scratch' >empty/Dockerfile; printf 'a\n[\n' >empty/.dockerignore; kelp build empty`, ".dockerignore:2")
		s.fails("kelp build --secret id=key,src=absent app", "--secret", "absent")
		s.fails("$BUILD --target broken -o out.tar app; test -e out.tar")
		s.equals("kelp image list", before)
	})
	s.step("an interrupt ends the step", func(s terminal) {
		job := s.start(`printf 'FROM app:1\nRUN echo begun; sleep 987\n' >slow; exec kelp build -f slow app`)
		job.await(" begun\n")
		s.run("pkill -INT -xf 'kelp build -f slow app'")
		if code := job.wait(); code != 1 {
			fatalf(s.t, "exit code %d:\n%s", code, job.output())
		}
		s.eventually("! pgrep -xf 'sleep 987'")
	})
	s.step("elsewhere", func(s terminal) {
		s.run("$BUILD -t $1/built:1 -t $1/built:2 --push -o out.tar app", reg.Private)
		s.equals(fmt.Sprintf(`{ skopeo inspect --tls-verify=false docker://%s/built:2; skopeo inspect oci-archive:out.tar:1; } | jq -r .Digest | uniq | wc -l`, reg.Plain), "1")
		s.fails("DOCKER_CONFIG=/nonexistent $BUILD -t "+reg.Private+"/built:3 --push app", "push "+reg.Private+"/built:3")
	})
	s.step("only the owner opens the socket", func(s terminal) {
		socket := strings.TrimPrefix(s.run("kelp builder address"), "unix://")
		const greet = `curl -sS --max-time 60 --http2-prior-knowledge --unix-socket "$SOCKET" -o /dev/null -w '%{http_version}' http://builder`
		s.with("SOCKET="+socket).equals(greet, "2")
		s.run(`cd; chmod a+x . .local .local/share; cd $(dirname $1); chmod a+x . .. ../.. ../../.. ../../../..; chmod a+rw $1`, socket)
		newUser(s.t, s.Host, "eve", ordinary).with("SOCKET=" + socket).fails(greet)
	})
	s.step("prune ends the builder and removes its cache", func(s terminal) {
		s.run("kelp image prune")
		s.eventually("! pgrep -x kelp-builder")
		s.prints("kelp image list", "app:1")
		s.neverSays("$BUILD -t app:1 app 2>&1", "CACHED")
		s.wantOutput("kelp-2", "app:1", "cat /runs", "1")
	})
	s.step("a killed builder with a damaged cache", func(s terminal) {
		s.run("pkill -KILL -x kelp-builder; kelp shell -- truncate -s 100 /var/lib/kelp/builder/cache.db; $BUILD -t app:1 app")
		s.prints("kelp logs builder", "the build cache is removed")
	})
}

const ownersDockerfile = `FROM $BASE AS other
RUN mkdir -p /made/dir && echo >/made/dir/file && ln -s file /made/dir/link && chown -R 70:71 /made
FROM $BASE
RUN echo "deb [trusted=yes] $REPOSITORY ./" >/etc/apt/sources.list && apt-get update && apt-get install -y owned
COPY --chown=1001:50 tree /srv/copied
COPY --chown=app:staff tree/file /srv/named
COPY --from=other /made /srv/kept
COPY --from=other --chown=5:6 /made/dir /srv/given
RUN cd /srv && echo more >>base/old && cp -a base clone && tar -c base | tar -x --transform s/base/untarred/ && \
    touch root group && chgrp 50 group && ln -s root link && chown -h 7:8 link && touch -h link && mkfifo pipe && chown 9 pipe && \
    install -d -m 2777 -g 50 setgid && touch setgid/roots && chown 0:0 copied/file && mv clone/old clone/moved && \
    setpriv --reuid 33 --regid 34 --clear-groups sh -c 'touch setgid/dropped /tmp/dropped'
USER app
WORKDIR /srv/work
RUN mkdir -p a/b && echo >a/b/temp && mv a/b/temp a/b/file && ln -s file a/b/link && cp -a /srv/base copy && \
    touch shared /srv/setgid/apps && chgrp staff shared && ! chown 0 shared && ! chgrp 0 shared && test $(stat -c %u /srv/root) = 0
`

// wantedOwners are also what the kernel gives, in the test's run with subordinate IDs.
const wantedOwners = `srv/base 999/999
srv/base/link 999/999
srv/base/old 999/999
srv/clone 999/999
srv/clone/link 999/999
srv/clone/moved 999/999
srv/copied 1001/50
srv/copied/file 0/0
srv/copied/link 1001/50
srv/given 5/6
srv/given/file 5/6
srv/given/link 5/6
srv/group 0/50
srv/installed 42/50
srv/kept 0/0
srv/kept/dir 70/71
srv/kept/dir/file 70/71
srv/kept/dir/link 70/71
srv/link 7/8
srv/named 1001/50
srv/packaged 33/33
srv/pipe 9/0
srv/root 0/0
srv/setgid 0/50
srv/setgid/apps 1001/50
srv/setgid/dropped 33/50
srv/setgid/roots 0/50
srv/untarred 999/999
srv/untarred/link 999/999
srv/untarred/old 999/999
srv/work 1001/1002
srv/work/a 1001/1002
srv/work/a/b 1001/1002
srv/work/a/b/file 1001/1002
srv/work/a/b/link 1001/1002
srv/work/copy 1001/1002
srv/work/copy/link 1001/1002
srv/work/copy/old 1001/1002
srv/work/shared 1001/50
tmp/dropped 33/34`

// listOwners prints the last owner that the layers of out.tar give each file.
const listOwners = `blob() { tar -xOf out.tar blobs/${1/://}; }
	for layer in $(blob $(tar -xOf out.tar index.json | jq -r .manifests[0].digest) | jq -r .layers[].digest); do
		blob $layer | tar -tvz --numeric-owner
	done | awk '$6 ~ /^(srv|tmp)\/./ { sub("/$", "", $6); owner[$6] = $2 } END { for (f in owner) print f, owner[f] }' | LC_ALL=C sort`

const makeRepository = `mkdir -p deb/DEBIAN deb/srv repository; touch deb/srv/packaged; chown 33:33 deb/srv/packaged
	printf 'Package: owned\nVersion: 1\nArchitecture: all\nMaintainer: kelp\nDescription: owners\n' >deb/DEBIAN/control
	printf '#!/bin/sh\ninstall -o _apt -g staff /dev/null /srv/installed\n' >deb/DEBIAN/postinst; chmod 755 deb/DEBIAN deb/DEBIAN/postinst
	dpkg-deb -Zgzip --build deb repository/owned.deb; cd repository
	{ cat ../deb/DEBIAN/control; echo "Filename: ./owned.deb"; echo "Size: $(stat -c %s owned.deb)"; echo "SHA256: $(sha256sum <owned.deb | cut -c -64)"; } >Packages`

func TestBuildGivesFilesTheirOwners(t *testing.T) {
	t.Parallel()
	check(t, reg.Push(t.Context(), images.Apt))
	single := clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}}
	for name, start := range map[string]func(*testing.T) terminal{
		"subordinate IDs": func(t *testing.T) terminal { return newCluster(t, clusterSpec{}) },
		"a single ID":     func(t *testing.T) terminal { return newCluster(t, single) },
		"and no overlays": func(t *testing.T) terminal {
			s, _ := newDiskCluster(t, single, testhost.DiskOptions{MiB: 6000, NoOverlays: true})
			return s
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			mirror := terminal{newHost(t).Root(), t}
			mirror.run(makeRepository)
			serveHTTP(t, mirror.Host, ":80", http.FileServer(http.Dir(mirror.Path("repository"))))
			s := start(t)
			s.write("app/Dockerfile", strings.NewReplacer("$BASE", reg.TLS+"/apt:1", "$REPOSITORY", "http://"+mirror.Host.DNSName()).Replace(ownersDockerfile))
			s.run("mkdir app/tree; echo >app/tree/file; ln -s file app/tree/link; kelp build -t owners -o out.tar app")
			s.equals(listOwners, wantedOwners)
			s.wantOutput("kelp", "owners", "id -u; touch shared", "1001")
		})
	}
}

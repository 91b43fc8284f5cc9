//go:build e2e

package chaos

import (
	"flag"
	"strings"
	"testing"

	"kelp/test/images"
)

var unsynced = flag.String("unsynced", "", "a kelp `program` from before layers were synced, such as commit 73acef3's")

// The first half shows that the test's disk does lose what was not synced.
func TestAStoreThatAnEarlierKelpLeftUnsynced(t *testing.T) {
	if *unsynced == "" {
		t.Skip("give -unsynced")
	}
	o := newOutage(t, "upgrade", 0, false)
	check(t, o.Install(*unsynced, "kelp"))
	const ref = "localhost/old:1"
	archive, err := images.Sample("old:1", 1).Archive(t.Context(), images.DockerArchive, ref)
	check(t, err)
	check(t, o.CopyFile(archive, "image.tar"))
	o.up("--config kelp.yaml")
	o.createPod(idlePod("old"))
	await(t, "a pod", func() error { return o.runs("old") })
	o.run("kelp image load image.tar")
	check(t, o.disk.CutPower(t.Context()))
	empty, err := o.Host.Root().Run(t.Context(), "find", o.disk.Path, "-path", "*/fs/bin/busybox", "-empty")
	if check(t, err); empty == "" {
		t.Fatal("the cut left the loaded image whole")
	}

	o.run("rm bin/kelp")
	o.up("")
	o.promised.loaded = []string{ref}
	o.runImages()
	await(t, "the old pod", func() error { return o.runs("old") })
	if list := o.run(`kelp shell -- sh -c 'cat /var/lib/kelp/images/*'`); !strings.Contains(list, ref) || strings.Contains(list, "toolbox") {
		t.Errorf("want the loaded image alone in the catalog:\n%s", list)
	}
}

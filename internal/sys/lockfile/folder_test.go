package lockfile

import "testing"

func TestAPinShowsUntilItIsClosed(t *testing.T) {
	dir := t.TempDir()
	pin, err := Pin(dir)
	if err != nil || !Held(dir) {
		t.Fatalf("a pinned folder is not held: %v", err)
	}
	if pin.Close(); Held(dir) {
		t.Error("the folder is still held")
	}
}

func TestWhichMountsKeepLocksLocal(t *testing.T) {
	for mount, want := range map[[2]string]bool{
		{"ext4", "rw"}:    false,
		{"fuseblk", "rw"}: false,
		{"nfs4", "rw,vers=4.2,local_lock=none,addr=192.0.2.1"}: false,
		{"nfs", "rw,vers=3,local_lock=flock"}:                  false,
		{"nfs", "rw,vers=3,nolock,local_lock=all"}:             true,
		{"nfs4", "rw,local_lock=posix"}:                        true,
		{"lustre", "rw,flock,lazystatfs"}:                      false,
		{"lustre", "rw,localflock,lazystatfs"}:                 true,
		{"fuse.sshfs", "rw,user_id=1000"}:                      true,
	} {
		if got := keepsLocksLocal(mount[0], mount[1]); got != want {
			t.Errorf("%v: got %v", mount, got)
		}
	}
}

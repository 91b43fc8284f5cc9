//go:build e2e

package chaos

import (
	"bufio"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/internal/contract/snapshot"
	"kelp/test/images"
	"kelp/test/testhost"
)

var cuts = flag.Int("cuts", 0, "how many power cuts; make test-power sets it")

// An outage is one user's cluster on a disk that loses what was not synced,
// with what kelp has promised about it.
type outage struct {
	*user
	disk   *testhost.Disk
	claims typedcorev1.PersistentVolumeClaimInterface
	round  int
	random *rand.Rand
	// took is how long each kind of command last ran when left alone.
	took map[string]time.Duration
	// exists is set while there is a cluster, and promised is what it must hold.
	exists   bool
	promised promises
	// saved is what the snapshot must hold, if there must be one.
	saved *promises
}

// After each cut, kelp up must bring back all that was acknowledged, and find
// nothing to repair. A seed fixes the draws, but not what had been done by then.
func TestPowerCuts(t *testing.T) {
	if *cuts == 0 {
		t.Skip("run make test-power")
	}
	hosts := []struct {
		name   string
		subIDs int
		native bool
	}{
		{"ids", 0, false}, {"single", testhost.NoSubIDs, false},
		{"ids-native", 0, true}, {"single-native", testhost.NoSubIDs, true},
	}
	t.Logf("seed %d", *seed)
	for i, h := range hosts {
		t.Run(h.name, func(t *testing.T) {
			o := newOutage(t, h.name, h.subIDs, h.native)
			played := map[string]int{}
			defer func() { t.Logf("cuts passed: %v", played) }()
			// The hosts take the rounds in turn.
			for o.round = i + 1; o.round <= *cuts; o.round += len(hosts) {
				began := time.Now()
				o.random = rand.New(rand.NewPCG(*seed, uint64(o.round)))
				name, play := o.draw()
				t.Logf("cut %d: %s", o.round, name)
				play(o)
				if o.exists {
					o.verify()
				}
				played[name]++
				t.Logf("\tsound after %.1f s, with %v", time.Since(began).Seconds(), o.promised)
			}
		})
	}
}

func newOutage(t *testing.T, name string, subIDs int, native bool) *outage {
	h, err := lan.AddHost("power-" + name)
	check(t, err)
	account, err := h.AddUser("pat", testhost.UserOptions{SubIDs: subIDs})
	check(t, err)
	o := &outage{user: &user{User: account, t: t}, took: map[string]time.Duration{}}
	t.Cleanup(func() {
		if t.Failed() {
			report, _ := o.try(`set +e; kelp status; kelp kubectl --request-timeout 20s get pods,pvc
				kelp kubectl --request-timeout 20s get events --sort-by .lastTimestamp | tail -n 15 | cut -c -500
				for log in keeper init containerd control-plane node; do echo "--- $log"; kelp logs $log --tail 12 | cut -c -500; done`)
			t.Log(report)
		}
		check(t, errors.Join(h.Close(), os.RemoveAll(h.Root().Home)))
	})
	o.disk, err = account.AddDisk(t.Context(), "disk", testhost.DiskOptions{MiB: 3000, NoOverlays: native})
	check(t, err)
	o.Env = append(o.Env, "KELP_HOME="+o.disk.Path+"/state", "KUBECONFIG="+o.disk.Path+"/kubeconfig", "KELP_CLUSTER=kelp")
	check(t, errors.Join(o.WriteFile("ca.crt", reg.CA, 0o644), o.WriteFile("kelp.yaml", fmt.Sprintf(settings, reg.TLS), 0o644)))
	return o
}

func (o *outage) draw() (string, func(*outage)) {
	type card struct {
		name   string
		weight int
		play   func(*outage)
	}
	cards := []card{{"unpacking", 1, (*outage).unpacking}, {"first up", 1, (*outage).firstUp}}
	if o.exists {
		cards = []card{
			{"running", 3, (*outage).running}, {"up", 2, (*outage).restart}, {"pull", 3, (*outage).pull},
			{"image load", 4, (*outage).load}, {"snapshot save", 3, (*outage).save}, {"delete", 3, (*outage).delete},
		}
	} else if o.saved != nil {
		cards = append(cards, card{"snapshot restore", 5, (*outage).restore})
	}
	var deck []card
	for _, c := range cards {
		deck = append(deck, slices.Repeat([]card{c}, c.weight)...)
	}
	drawn := deck[o.random.IntN(len(deck))]
	return drawn.name, drawn.play
}

// cutDuring cuts the power at a random moment of some work, or as soon as that
// is done, if it ends first. It reports whether the work succeeded.
func (o *outage) cutDuring(kind string, guess time.Duration, work func(context.Context) error) (succeeded bool) {
	o.t.Helper()
	if took, known := o.took[kind]; known {
		guess = took
	}
	ctx, cancel := context.WithTimeout(o.t.Context(), *patience)
	defer cancel()
	began, moment := time.Now(), time.Duration(o.random.Float64()*1.5*float64(guess))
	working, stop := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- work(working) }()
	select {
	case err := <-ended:
		stop()
		check(o.t, err)
		o.took[kind] = time.Since(began)
		o.t.Logf("\tcutting just after it, at %v", o.took[kind].Round(time.Millisecond))
		check(o.t, o.disk.CutPower(ctx))
		return true
	case <-time.After(moment):
		o.t.Logf("\tcutting %v into it", moment.Round(time.Millisecond))
		check(o.t, o.disk.CutPower(ctx))
		stop()
		return <-ended == nil
	}
}

// cutCommand is cutDuring for a command, from when it prints cue.
func (o *outage) cutCommand(command, cue string, guess time.Duration) (succeeded bool) {
	o.t.Helper()
	output, toOutput := io.Pipe()
	cmd := o.Command(o.t.Context(), "sh", "-c", "exec "+command)
	cmd.Stdout, cmd.Stderr = toOutput, toOutput
	check(o.t, cmd.Start())
	go func() { toOutput.CloseWithError(cmd.Wait()) }()
	said := bufio.NewReader(output)
	for seen := cue == ""; !seen; {
		line, err := said.ReadString('\n')
		check(o.t, err)
		seen = strings.Contains(line, cue)
	}
	return o.cutDuring(command+cue, guess, func(context.Context) error {
		text, err := io.ReadAll(said)
		if err != nil {
			return fmt.Errorf("$ %s\n%s%w", command, text, err)
		}
		return nil
	})
}

// up starts the cluster, which must need no other remedy and have lost no image.
func (o *outage) up(flags string) {
	o.t.Helper()
	if said := o.run(upCommand + " " + flags); strings.Contains(said, "lost") {
		o.t.Fatal(said)
	}
	o.exists = true
	o.reconnect()
}

func (o *outage) unpacking() { o.create("Unpacking", time.Second) }

func (o *outage) firstUp() { o.create("", 8*time.Second) }

func (o *outage) create(cue string, guess time.Duration) {
	o.promised = promises{}
	flags := "--config kelp.yaml"
	if cue != "" {
		o.run(`rm -rf "$KELP_HOME/payloads"`) // A power cut may undo their removal.
		// The moment must fall in the unpacking, however long all of up takes.
		defer delete(o.took, createCommand+cue)
	}
	if o.cutCommand(createCommand, cue, guess) {
		flags = "" // The settings are among what it must have kept.
	}
	o.up(flags)
}

func (o *outage) restart() {
	o.run("kelp down")
	o.cutCommand(upCommand, "", 4*time.Second)
	o.up("")
}

// running cuts while objects are written, and a pod writes to a new claim.
func (o *outage) running() {
	claim := fmt.Sprint("claim-", o.round)
	objects, rows := o.writeObjects(), 0
	o.cutDuring("running", 4*time.Second, func(ctx context.Context) error { return o.writeRows(ctx, claim, &rows) })
	o.promised.objects = append(o.promised.objects, objects()...)
	if rows > 0 {
		o.promised.claims = append(o.promised.claims, claimed{claim, rows})
	}
	o.up("")
	check(o.t, o.removePod(claim))
}

func (o *outage) sample() images.Image {
	return images.Sample(fmt.Sprintf("power:%d", o.round), 1+o.random.IntN(2))
}

func (o *outage) pull() {
	sample := o.sample()
	check(o.t, reg.Push(o.t.Context(), sample))
	ref, pod := reg.TLS+"/"+sample.Name, idlePod(fmt.Sprint("pull-", o.round))
	pod.Spec.Containers[0].Image = ref
	o.createPod(pod)
	ran := o.cutDuring("pull", 2*time.Second, func(ctx context.Context) error {
		for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
			if o.runs(pod.Name) == nil {
				return nil
			}
		}
		return ctx.Err()
	})
	o.up("")
	if !ran {
		await(o.t, "the pull to be finished", func() error { return o.runs(pod.Name) })
	}
	check(o.t, o.removePod(pod.Name))
	o.promised.pulled = []string{ref}
}

func (o *outage) load() {
	sample := o.sample()
	ref := "localhost/" + sample.Name
	archive, err := sample.Archive(o.t.Context(), []images.Format{images.DockerArchive, images.OCIArchive}[o.random.IntN(2)], ref)
	check(o.t, err)
	check(o.t, o.CopyFile(archive, "image.tar"))
	if len(o.promised.loaded) == 2 {
		o.run("kelp image rm " + o.promised.loaded[0])
		o.promised.removed = append(o.promised.removed, o.promised.loaded[0])
		o.promised.loaded = o.promised.loaded[1:]
	}
	const load = "kelp image load image.tar"
	loaded := o.cutCommand(load, "", 600*time.Millisecond)
	o.up("")
	// An image that is listed must be whole, even if the load never said so.
	if !loaded && !strings.Contains(o.run("kelp image list"), ref+" ") {
		o.run(load)
	}
	o.promised.loaded = append(o.promised.loaded, ref)
}

// save wants the file to be the last snapshot or the new one.
func (o *outage) save() {
	path := o.disk.Outside(o.disk.Path + "/snapshot")
	before, _ := os.ReadFile(path)
	saved := o.cutCommand("kelp snapshot save disk/snapshot", "", time.Second)
	after, err := os.ReadFile(path)
	if saved || o.saved != nil || !errors.Is(err, fs.ErrNotExist) {
		check(o.t, err)
		_, err = snapshot.Verify(strings.NewReader(string(after)))
		check(o.t, err)
	}
	if !slices.Equal(before, after) {
		o.saved = new(o.promised.inSnapshot())
	} else if saved {
		o.t.Fatal("the snapshot that was saved is not in its file")
	}
	o.up("")
}

func (o *outage) isListed() bool { return o.run("kelp list -o json | jq length") != "0" }

// restore wants the cluster whole or absent.
func (o *outage) restore() {
	const restore = "kelp snapshot restore --timeout 0 disk/snapshot --config kelp.yaml"
	if restored := o.cutCommand(restore, "", 6*time.Second); !o.isListed() {
		if restored {
			o.t.Fatal("the cluster that was restored is gone")
		}
		o.run(restore)
	}
	o.promised = o.saved.inSnapshot()
	o.up("")
}

// delete wants the cluster whole or gone.
func (o *outage) delete() {
	deleted := o.cutCommand("kelp delete --yes", "", 700*time.Millisecond)
	if o.isListed() {
		if deleted {
			o.t.Fatal("the cluster that was deleted is back")
		}
		o.up("")
		return
	}
	o.exists, o.promised = false, promises{}
	if !deleted {
		o.run("kelp delete --yes")
	}
	if left := o.run(`find "$KELP_HOME" -path '*/nodes/*' -prune; grep -s client-key "$KUBECONFIG" || true`); left != "" {
		o.t.Fatalf("the cluster that was deleted has left:\n%.500s", left)
	}
}

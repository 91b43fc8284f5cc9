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
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/internal/contract/snapshot"
	"kelp/test/images"
	"kelp/test/testhost"
)

var (
	rounds = flag.Int("rounds", 200, "how many kills with subordinate IDs, and how many on a single ID")
	seed   = flag.Uint64("seed", 1, "decides each round's kind, and its draws of victim and moment")
	only   = flag.String("only", "", "play only the rounds whose `kinds` are in this comma-separated list")
)

// A kind of round. Each has one kill, of one process or of all.
type kind struct {
	name   string
	weight int
	play   func(*game)
}

var kinds = []kind{
	{"running", 24, (*game).running},
	{"down", 2, (*game).down},
	{"up", 2, (*game).up},
	{"image load", 3, (*game).imageLoad},
	{"snapshot save", 3, (*game).save},
	// These make bob's cluster, and the next round deletes it.
	{"unpacking", 1, (*game).unpacking},
	{"first up", 2, (*game).firstUp},
	{"snapshot restore", 1, (*game).restore},
	{"join", 2, (*game).join},
}

var deletion = kind{name: "delete", play: (*game).delete}

// A game is ann's cluster, which is written to throughout, and bob's, which comes and goes.
type game struct {
	t        *testing.T
	ann, bob *user
	load     load
	round    int
	random   *rand.Rand
	// took is how long each command last ran when left alone.
	took map[string]time.Duration
	// singleID is set if neither user has subordinate IDs.
	singleID bool
	// bobHasCluster is set between the round that makes one and the next.
	bobHasCluster bool
}

// After each kill the cluster must work again, with every acknowledged write.
// A seed fixes the draws, but not what the processes had done by then.
func TestKills(t *testing.T) {
	t.Run("subordinate", func(t *testing.T) { playKills(t, "", testhost.UserOptions{}) })
	t.Run("single", func(t *testing.T) { playKills(t, "1", testhost.UserOptions{SubIDs: testhost.NoSubIDs}) })
}

func playKills(t *testing.T, suffix string, ids testhost.UserOptions) {
	g := &game{
		t: t, ann: newUserWith(t, "ann"+suffix, ids), bob: newUserWith(t, "bob"+suffix, ids),
		singleID: ids.SubIDs == testhost.NoSubIDs, took: map[string]time.Duration{},
	}
	g.ann.create("--advertise-address " + g.ann.Host.IPv4.String())
	if has := g.ann.status().SubordinateIDs; (has == 0) != g.singleID {
		t.Fatalf("the cluster has %d subordinate IDs", has)
	}
	g.load = g.ann.startLoad()
	before := g.ann.steadyFootprint()
	for _, kind := range []string{"process postgres", "pods' network records", "pods' addresses", "pods' folders"} {
		if before[kind] != 1 {
			t.Fatalf("with one pod, the footprint has %d of %q", before[kind], kind)
		}
	}
	t.Logf("seed %d", *seed)

	played := map[string]int{}
	defer func() { t.Logf("rounds passed: %v; %v", played, g.load) }()
	for g.round = 1; g.round <= *rounds; g.round++ {
		began := time.Now()
		g.random = rand.New(rand.NewPCG(*seed, uint64(g.round)))
		k := g.draw()
		t.Logf("round %d: %s", g.round, k.name)
		k.play(g)
		g.load.verify(g.ann, g.load.acknowledged())
		await(t, "deleted pods to go", func() error { return g.ann.hasOnly("db-0") })
		// An ended sandbox keeps these mounts until the kubelet's next collection, once a minute.
		g.ann.awaitFootprint(before, "/sandboxes/")
		if g.round%25 == 0 || g.round == *rounds {
			g.ann.awaitFootprint(before)
			g.ann.awaitFreeBlocks()
			await(t, "kelp status to be content", func() error { return none("problems", g.ann.status().Problems) })
		}
		played[k.name]++
		t.Logf("\tsound after %.1f s", time.Since(began).Seconds())
	}
	g.ann.run("kelp delete --yes")
	g.ann.checkNothingLeft()
}

func (g *game) draw() kind {
	if g.bobHasCluster {
		return deletion
	}
	var deck []kind
	for _, k := range kinds {
		if *only == "" || slices.Contains(strings.Split(*only, ","), k.name) {
			deck = append(deck, slices.Repeat([]kind{k}, k.weight)...)
		}
	}
	if len(deck) == 0 {
		g.t.Fatalf("-only %s names no kind of round", *only)
	}
	return deck[g.random.IntN(len(deck))]
}

// strike kills all of the user's processes, with the chance given, or else one.
// Each program is as likely as any other, however many of it run.
func (g *game) strike(u *user, chanceOfAll float64, when string) {
	byKind := map[string][]testhost.Process{}
	for _, p := range u.processes() {
		byKind[kindOf(p)] = append(byKind[kindOf(p)], p)
	}
	if g.random.Float64() < chanceOfAll || len(byKind) == 0 {
		g.t.Logf("\tkilling all (%d programs) %s", len(byKind), when)
		u.killAll()
		return
	}
	name := slices.Sorted(maps.Keys(byKind))[g.random.IntN(len(byKind))]
	victim := byKind[name][g.random.IntN(len(byKind[name]))]
	u.kill(victim)
	g.t.Logf("\tkilled %s %s: %.150s", name, when, victim)
}

// interrupt runs a command and strikes at a random moment of it, counted from
// its printing cue. It reports whether the command succeeded all the same. A
// moment that comes too late is not drawn again: such a kill must do no harm either.
func (g *game) interrupt(u *user, command, cue string, window time.Duration) (succeeded bool) {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), *patience)
	defer cancel()
	if took, known := g.took[command+cue]; known {
		window = took
	}
	output, toOutput := io.Pipe()
	cmd := u.Command(ctx, "sh", "-c", "exec "+command)
	cmd.Stdout, cmd.Stderr = toOutput, toOutput
	check(g.t, cmd.Start())
	ended := make(chan error, 1)
	go func() {
		err := cmd.Wait()
		toOutput.Close()
		ended <- err
	}()
	lines := bufio.NewScanner(output)
	for seen := cue == ""; !seen && lines.Scan(); {
		seen = strings.Contains(lines.Text(), cue)
	}
	go func() { _, _ = io.Copy(io.Discard, output) }()

	began, moment := time.Now(), time.Duration(g.random.Float64()*float64(window))
	var err error
	select {
	case err = <-ended:
		check(g.t, err)
		g.took[command+cue] = time.Since(began)
		g.strike(u, 0.5, "just after the command")
	case <-time.After(moment):
		g.strike(u, 0.5, fmt.Sprintf("%v into the command", moment.Round(time.Millisecond)))
		err = <-ended
	}
	if ctx.Err() != nil {
		g.t.Fatalf("%s hangs after the kill", command)
	}
	return err == nil
}

// heal runs kelp up, as a user would, until the condition holds. A cluster whose
// init was killed may pass for running a moment longer.
func (g *game) heal(u *user, what string, condition func() error) {
	g.t.Helper()
	u.run(upCommand)
	await(g.t, what, func() error {
		err := condition()
		if err != nil && len(u.processes()) == 0 {
			u.run(upCommand)
		}
		return err
	})
}

func (g *game) healAnn() {
	g.t.Helper()
	g.heal(g.ann, "writes", g.load.flowing())
}

func (g *game) podName() string { return fmt.Sprint("round-", g.round) }

// running strikes while a pod starts, which has IDs of its own if there are any.
func (g *game) running() {
	pod := idlePod(g.podName())
	pod.Spec.HostUsers = new(g.singleID)
	g.ann.createPod(pod)
	time.Sleep(time.Duration(g.random.Float64() * float64(600*time.Millisecond)))
	g.strike(g.ann, 0.08, "as a pod starts")
	g.healAnn()
	g.ann.runPod(pod.Name)
}

func (g *game) down() {
	g.interrupt(g.ann, "kelp down", "", time.Second)
	g.ann.run("kelp down")
	await(g.t, "down to end all processes", func() error { return none("processes", g.ann.processes()) })
	check(g.t, none("ports", g.ann.ports()))
	g.healAnn()
}

func (g *game) up() {
	g.ann.run("kelp down")
	g.interrupt(g.ann, upCommand, "", 6*time.Second)
	g.healAnn()
}

// imageLoad loads an image whose last layer is new to the node.
func (g *game) imageLoad() {
	image, ref := images.Server, "localhost/"+g.podName()+":1"
	image.Layers = append(slices.Clip(image.Layers), images.Layer{Files: []images.File{{Path: "/name", Content: strings.Repeat(ref, 1000)}}})
	archive, err := image.Archive(g.t.Context(), images.DockerArchive, ref)
	check(g.t, err)
	check(g.t, g.ann.CopyFile(archive, "image.tar"))
	const load = "kelp image load image.tar"
	loaded := g.interrupt(g.ann, load, "", time.Second)
	g.healAnn()
	if !loaded {
		g.ann.run(load)
	}
	pod := idlePod(g.podName())
	pod.Spec.Containers[0].Image = ref
	g.ann.createPod(pod)
	g.ann.runPod(pod.Name)
}

const saveCommand = "kelp snapshot save --volumes backups/last"

// save wants the file to be the last snapshot or the new one, and nothing beside it.
func (g *game) save() {
	g.ann.run("mkdir -p backups")
	saved := g.interrupt(g.ann, saveCommand, "", 2*time.Second)
	g.healAnn()
	file, err := os.Open(g.ann.Path("backups/last"))
	if err == nil {
		defer file.Close()
		_, err = snapshot.Verify(file)
	}
	if saved || !errors.Is(err, fs.ErrNotExist) {
		check(g.t, err)
	}
	check(g.t, none("parts of snapshots", slices.DeleteFunc(names(g.ann.Path("backups")), func(name string) bool { return name == "last" })))
}

const createCommand = upCommand + " --config kelp.yaml"

func (g *game) unpacking() { g.create("Unpacking", time.Second) }

func (g *game) firstUp() { g.create("", 8*time.Second) }

func (g *game) create(cue string, window time.Duration) {
	g.bobHasCluster = true
	g.interrupt(g.bob, createCommand, cue, window)
	g.bob.create("")
	pod := idlePod(g.podName())
	g.heal(g.bob, "a pod", func() error { return errors.Join(g.bob.addPod(pod), g.bob.runs(pod.Name)) })
}

// restore gives bob a copy of ann's cluster, saved in mid-write.
func (g *game) restore() {
	g.bobHasCluster = true
	promised := g.load.acknowledged()
	if said := g.ann.run("mkdir -p backups; " + saveCommand); strings.Contains(said, "changed") {
		g.t.Fatal(said)
	}
	check(g.t, g.bob.CopyFile(g.ann.Path("backups/last"), "last"))
	const restore = "kelp snapshot restore --timeout 0 --config kelp.yaml last"
	g.interrupt(g.bob, restore, "", 4*time.Second)
	if g.bob.run("kelp list -o json | jq length") == "0" {
		g.bob.run(restore)
	}
	g.bob.create("")
	g.heal(g.bob, "the restored database", func() error {
		ctx, cancel := context.WithTimeout(g.t.Context(), 3*time.Second)
		defer cancel()
		_, err := g.bob.query(ctx, "select 1")
		return err
	})
	g.load.verify(g.bob, promised)
}

// join makes bob's host a worker of ann's cluster.
func (g *game) join() {
	g.bobHasCluster = true
	check(g.t, g.bob.WriteFile("token", g.ann.run("kelp token create 2>/dev/null"), 0o600))
	// ann's node has the name that bob's commands otherwise use.
	g.bob.Env = append(g.bob.Env, "KELP_CLUSTER=worker")
	const join = "kelp join --timeout 0 --config kelp.yaml --token-file token"
	g.interrupt(g.bob, join, "", 5*time.Second)
	g.bob.run(join)
	pod := idlePod(g.podName())
	pod.Spec.NodeSelector["kubernetes.io/hostname"] = "worker"
	g.heal(g.bob, "a pod on the worker", func() error { return errors.Join(g.ann.addPod(pod), g.ann.runs(pod.Name)) })
	g.ann.runPod(pod.Name)
}

func (g *game) delete() {
	g.bobHasCluster = false
	g.interrupt(g.bob, "kelp delete --yes", "", 500*time.Millisecond)
	g.bob.run("kelp delete --yes")
	g.bob.checkNothingLeft()
	g.bob.Env = append(g.bob.Env, "KELP_CLUSTER=kelp")
	await(g.t, "bob's node to have left", func() error {
		nodes, err := g.ann.api.nodes.List(g.t.Context(), metav1.ListOptions{FieldSelector: "metadata.name!=kelp"})
		if err == nil && len(nodes.Items) > 0 {
			err = fmt.Errorf("node %s is still there", nodes.Items[0].Name)
		}
		return err
	})
}

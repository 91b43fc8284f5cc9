package cluster

import (
	"context"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/shell"
	"kelp/internal/host/bugreport"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
)

// reportTime bounds each question, since a report is wanted when things hang.
const reportTime = 30 * time.Second

// listSecrets prints the values of all Secrets in base64, one to a line. It
// leaves out the largest, such as Helm's releases, which no log would quote.
const listSecrets = `go-template={{range .items}}{{range $key, $value := .data}}` +
	`{{if and (ne $key "namespace") (lt (len $value) 16384)}}{{$value}}{{"\n"}}{{end}}{{end}}{{end}}`

// overviews show the cluster's objects, and none of their specs.
var overviews = map[string]string{
	"nodes.txt":    "describe nodes",
	"pods.txt":     "get pods --all-namespaces --output wide",
	"services.txt": "get services --all-namespaces --output wide",
	"events.txt":   "get events --all-namespaces --sort-by .lastTimestamp",
}

// Report adds to b what a bug report needs of a cluster in any state, and the
// secrets to take out. What cannot be read is named in its place.
func Report(ctx context.Context, c state.Cluster, b *bugreport.Bundle, p Progress) error {
	if _, err := load(c); errors.Is(err, ErrNotFound) {
		p.Note(fmt.Sprintf("there is no cluster %q, so the bundle describes only this host", c.Name))
		return nil
	}
	for _, node := range append(siblingsOf(c, p), c) {
		reportNode(ctx, node, b)
	}
	if values, err := query(ctx, c, "kubectl", "get", "secrets", "--all-namespaces", "--output", listSecrets); err != nil {
		p.Note("the cluster's Secrets cannot be listed, so the bundle has no objects or events, and its logs lack only what looks like a secret")
		mention(b.Create("objects.txt"), err)
	} else {
		for line := range strings.Lines(values) {
			value, _ := base64.StdEncoding.DecodeString(line)
			b.Secrets.Add(string(value))
		}
		for name, args := range overviews {
			quote(ctx, c, b.Create(name), "kubectl "+args)
		}
	}
	return context.Cause(ctx)
}

func reportNode(ctx context.Context, c state.Cluster, b *bugreport.Bundle) {
	create := func(name string) io.Writer { return b.Create(path.Join("nodes", c.Name, name)) }
	for _, name := range Components {
		log := create(name + ".log")
		mention(log, Logs(ctx, c, LogOptions{Components: []string{name}, Tail: -1}, log))
	}
	status, err := Inspect(ctx, c)
	if err != nil {
		status.Notes = append(status.Notes, err.Error())
	}
	writeJSON(create("status.json"), status)
	if record, err := load(c); err == nil {
		// Only the settings: the rest of a record is not for strangers.
		addSecrets(b, writeJSON(create("config.json"), record.Config))
	}
	if key, err := c.Node().Key(); err == nil {
		// WireGuard spells it in hex.
		b.Secrets.Add(key.String() + "\n" + hex.EncodeToString(key[:]))
	}
	if status.State == keeper.Stopped {
		return
	}
	quote(ctx, c, create("routes.txt"), "busybox ip route")
	quote(ctx, c, create("nftables.txt"), "nft list ruleset")
	// A node that cannot be asked leaves these to be known by their shape.
	// The second file is where a node of the first release has the logins.
	for _, file := range []string{nodefs.Settings, nodefs.Etc + "/registries.json"} {
		if settings, err := query(ctx, c, "cat", file); err == nil {
			addSecrets(b, []byte(settings))
		}
	}
	if key, err := query(ctx, c, "cat", nodefs.EncryptionKey); err == nil {
		b.Secrets.Add(key)
	}
}

// query runs a command in the node, and returns its output.
func query(ctx context.Context, c state.Cluster, args ...string) (string, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, reportTime, fmt.Errorf("%s: no answer in %s", args[0], reportTime))
	defer cancel()
	var stdout, stderr boundedBuffer
	code, err := Exec(ctx, c, shell.Request{Args: args}, shell.Streams{Stdout: &stdout, Stderr: &stderr})
	if err == nil && code != 0 {
		err = fmt.Errorf("%s ended with status %d: %s", args[0], code, &stderr.buf)
	}
	return stdout.buf.String(), err
}

// quote writes what a command prints in the node.
func quote(ctx context.Context, c state.Cluster, file io.Writer, command string) {
	out, err := query(ctx, c, strings.Fields(command)...)
	_, _ = io.WriteString(file, untrusted.Text(out))
	mention(file, err)
}

func mention(file io.Writer, err error) {
	if err != nil {
		_, _ = fmt.Fprintf(file, "[not read: %s]\n", untrusted.Text(err.Error()))
	}
}

func writeJSON(file io.Writer, value any) []byte {
	data, err := json.MarshalIndent(value, "", "  ")
	mention(file, err)
	_, _ = file.Write(append(data, '\n'))
	return data
}

func addSecrets(b *bugreport.Bundle, document []byte) {
	var value any
	if json.Unmarshal(document, &value) == nil {
		b.Secrets.AddFrom(value)
	}
}

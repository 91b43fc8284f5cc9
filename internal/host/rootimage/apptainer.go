package rootimage

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/shell"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	runscript   = ".singularity.d/runscript"
	envFolder   = ".singularity.d/env"

	maxScripts, maxScriptBytes = 100, 1 << 20
	// maxVariable is the most that Linux passes to a program.
	maxVariable = 128 << 10

	// sourceAll runs its arguments in the environment that Apptainer would give them.
	sourceAll = `for script in /` + envFolder + `/*.sh; do if [ -f "$script" ]; then . "$script"; fi; done; exec "$@"`
)

// ownScripts are the same in every image, and serve Apptainer's own options.
var ownScripts = []string{"01-base.sh", "94-appsbase.sh", "95-apps.sh", "99-base.sh", "99-runtimevars.sh"}

// apptainer has the files in which Apptainer keeps how an image runs, by their names.
// The content is nil if it was not kept.
type apptainer map[string]*bytes.Buffer

// keep returns where a regular file's content is to be copied.
func (a apptainer) keep(h *tar.Header) io.Writer {
	switch isScript := path.Dir(h.Name) == envFolder && path.Ext(h.Name) == ".sh" && !slices.Contains(ownScripts, path.Base(h.Name)); {
	case isScript && h.Size <= maxScriptBytes && len(a) < maxScripts:
		a[h.Name] = new(bytes.Buffer)
		return a[h.Name]
	case isScript || h.Name == runscript && h.Mode&0o111 != 0:
		a[h.Name] = nil
	}
	return io.Discard
}

// config makes a container run as apptainer run would. Variables become the image's
// own where they can, so that a pod's command, its env and kubectl exec work as usual.
func (a apptainer) config() (c oci.ImageConfig, notes []string) {
	c.Env = []string{defaultPath}
	if _, ok := a[runscript]; ok {
		c.Entrypoint = []string{"/" + runscript}
	} else {
		c.Cmd = []string{"/bin/sh"}
	}
	for _, name := range slices.Sorted(maps.Keys(a)) {
		if name == runscript {
			continue
		}
		plain := a[name] != nil
		if plain {
			c.Env, plain = assign(c.Env, a[name].String())
		}
		if !plain {
			c.Entrypoint = append([]string{"/bin/sh", "-c", sourceAll, "sh"}, c.Entrypoint...)
			return c, []string{"the image's /" + name + " has commands, which run before its runscript; " +
				"a pod's own command, and kubectl exec, get all its variables only if they begin with /.singularity.d/actions/exec"}
		}
	}
	return c, nil
}

var (
	// Quotes are the lexer's to judge. An unquoted operator or blank ends the match.
	assignment = regexp.MustCompile(`^(?:export\s+)?([A-Za-z_]\w*)=((?:'[^']*'|"(?:\\.|\$\{\w+:?-"(?:\\.|[^"\\])*"\}|[^"\\])*"|\\.|[^\s'"\\;&|<>()~])*)(?:\s+#.*)?$`)
	bareExport = regexp.MustCompile(`^export(\s+[A-Za-z_]\w*)+$`)
	needsShell = regexp.MustCompile("`|\\$[-($!?#*@0-9]")
	// A variable that only the running container has, such as HOME, cannot be filled in here.
	reference = regexp.MustCompile(`\$\{?([A-Za-z_]\w*)`)
	ofRuntime = regexp.MustCompile(`^(HOME|HOSTNAME|PWD|USER|TMPDIR|RANDOM|(APPTAINER|SINGULARITY|SLURM|KUBERNETES|JOB)_\w+)$`)
)

// assign applies a script's lines to env, up to the first that is more than an
// assignment. It reports whether there was none such.
func assign(env []string, script string) (_ []string, plain bool) {
	lexer := shell.NewLex('\\')
	for line := range strings.Lines(script) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' || bareExport.MatchString(line) {
			continue
		}
		m := assignment.FindStringSubmatch(line)
		if m == nil || needsShell.MatchString(m[2]) ||
			slices.ContainsFunc(reference.FindAllStringSubmatch(m[2], -1), func(r []string) bool { return r[1] != m[1] && ofRuntime.MatchString(r[1]) }) {
			return env, false
		}
		value, _, err := lexer.ProcessWord(m[2], shell.EnvsFromSlice(env))
		if err != nil || len(value) > maxVariable {
			return env, false
		}
		env = append(slices.DeleteFunc(env, func(old string) bool { return strings.HasPrefix(old, m[1]+"=") }), m[1]+"="+value)
	}
	return env, true
}

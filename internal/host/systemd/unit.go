package systemd

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/coreos/go-systemd/v22/daemon"

	"kelp/internal/sys/atomicfile"
)

// Service is a program that the manager starts with itself, gives a cgroup of
// its own, and restarts when it fails. The program must call NotifyReady.
type Service struct {
	Description string
	// Machine, if set, is the ID of the one host that runs it, among those that
	// share the user's home.
	Machine string
	Command []string
	// Environment holds NAME=VALUE.
	Environment []string
}

// Text is the service's unit file.
func (s Service) Text() string {
	var b strings.Builder
	line := func(parts ...string) { b.WriteString(strings.Join(parts, "") + "\n") }
	line("# kelp service install replaces this file. For your own changes: systemctl --user edit")
	line("[Unit]")
	line("Description=", escape(s.Description))
	if s.Machine != "" {
		line("ConditionHost=", escape(s.Machine))
	}
	line("StartLimitIntervalSec=0")
	line("\n[Service]")
	line("Type=notify")
	// systemd refuses quotes and backslashes in a program's path, but not in an
	// argument, so a shell stands in between.
	words := []string{"/bin/sh", "-c", `'exec "$$@"'`, "sh"}
	for _, word := range s.Command {
		words = append(words, `"`+strings.ReplaceAll(escape(word), "$", "$$")+`"`)
	}
	line("ExecStart=", strings.Join(words, " "))
	for _, variable := range s.Environment {
		line(EnvironmentLine(variable))
	}
	// The program bounds its own stop, by the grace periods of its pods.
	line(`Restart=on-failure
RestartSec=5
TimeoutStartSec=infinity
TimeoutStopSec=infinity
KillMode=mixed
Delegate=yes
TasksMax=infinity

[Install]
WantedBy=default.target`)
	return b.String()
}

// EnvironmentLine is the line of a unit file that sets NAME=VALUE.
func EnvironmentLine(variable string) string { return `Environment="` + escape(variable) + `"` }

// escape spells text for use between double quotes.
func escape(text string) string {
	var b strings.Builder
	for _, c := range []byte(text) {
		switch {
		case c == '%':
			b.WriteString("%%")
		case c < ' ' || c > '~' || c == '"' || c == '\\':
			fmt.Fprintf(&b, `\x%02x`, c)
		default:
			b.WriteByte(c)
		}
	}
	return b.String()
}

// UnitFile is the path of one of the user's unit files.
type UnitFile string

// FindUnit returns where the user's manager looks for the unit of that name.
func FindUnit(name string) (UnitFile, error) {
	dir, err := os.UserConfigDir()
	return UnitFile(filepath.Join(dir, "systemd", "user", name)), err
}

// Name is the unit's name.
func (f UnitFile) Name() string { return filepath.Base(string(f)) }

// link is what systemctl enable would make.
func (f UnitFile) link() string {
	return filepath.Join(filepath.Dir(string(f)), "default.target.wants", f.Name())
}

// Read returns the file's text, which is empty if there is no file.
func (f UnitFile) Read() (string, error) {
	text, err := os.ReadFile(string(f))
	return string(text), unlessAbsent(err)
}

// Install writes and enables the unit. Only the user can read it, since a
// proxy's address may hold a password.
func (f UnitFile) Install(text string) error {
	if err := os.MkdirAll(filepath.Dir(f.link()), 0o755); err != nil {
		return err
	}
	if err := atomicfile.Write(string(f), []byte(text), 0o600); err != nil {
		return err
	}
	if err := os.Symlink(string(f), f.link()); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Remove disables the unit and removes its file.
func (f UnitFile) Remove() error {
	return errors.Join(unlessAbsent(os.Remove(f.link())), unlessAbsent(os.Remove(string(f))))
}

func unlessAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// NotifyReady tells the manager that started this process, if one did, that the
// service is up.
func NotifyReady() error {
	_, err := daemon.SdNotify(true, daemon.SdNotifyReady)
	return err
}

package harness

import (
	"flag"
	"strings"
	"testing"
	"time"
)

func TestCheckFlags(t *testing.T) {
	for args, want := range map[string]string{
		"":                   "",
		"-rounds 1 -rest 1s": "",
		"-rounds 0":          "-rounds is 0",
		"-rest -1s":          "-rest is -1s",
		"-rounds 1 more":     `"more" is not a flag`,
	} {
		flags := flag.NewFlagSet("", flag.ContinueOnError)
		flags.Int("rounds", 3, "")
		flags.Duration("rest", time.Minute, "")
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		if err := checkFlags(flags); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

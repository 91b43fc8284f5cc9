package config

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

func TestImportingThePackageIsCheap(t *testing.T) {
	cmd := exec.Command(os.Args[0], "-test.run=^$")
	cmd.Env = append(os.Environ(), "GODEBUG=inittrace=1")
	out, err := cmd.CombinedOutput()
	match := regexp.MustCompile(`init kelp/internal/contract/config @.* (\d+) bytes`).FindSubmatch(out)
	if err != nil || match == nil {
		t.Fatalf("%v\n%s", err, out)
	}
	if size, _ := strconv.Atoi(string(match[1])); size > 4096 {
		t.Errorf("the package allocates %d bytes before main, in every pod's shim too", size)
	}
}

func TestNamesAreBounded(t *testing.T) {
	for _, c := range []struct {
		matches func(string) bool
		longest string
	}{
		{isCertName, "*." + strings.Repeat("1", 253)},
		{isLinkName, strings.Repeat("1", 15)},
		{isRegistryName, "[::1]:65535"},
	} {
		if !c.matches(c.longest) || c.matches(c.longest+"1") {
			t.Errorf("%q is not the longest name of its kind", c.longest)
		}
	}
}

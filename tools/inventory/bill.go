package main

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	cdx "github.com/CycloneDX/cyclonedx-go"
	"github.com/google/licensecheck"
)

// A release is a packed file, and the payload folder that went into it.
type release struct {
	file, version, payload string
	date                   time.Time
}

func writeBill(out io.Writer, r release, modules []module) error {
	packed, err := os.ReadFile(r.file)
	if err != nil {
		return err
	}
	packages, err := os.ReadFile(filepath.Join(r.payload, "licenses", "packages"))
	if err != nil {
		return err
	}
	distribution, err := exec.Command("sh", "-c", `. /etc/os-release; printf %s "$ID"`).Output()
	if err != nil {
		return fmt.Errorf("read /etc/os-release: %w", err)
	}
	components, err := packageComponents(string(packages), string(distribution))
	if err != nil {
		return err
	}
	for _, m := range modules {
		c, err := m.component()
		if err != nil {
			return err
		}
		components = append(components, c)
	}
	var refs []string
	for _, c := range components {
		refs = append(refs, c.BOMRef)
	}
	bom := cdx.NewBOM()
	bom.Metadata = &cdx.Metadata{
		Timestamp: r.date.UTC().Format(time.RFC3339),
		Component: &cdx.Component{
			Type: cdx.ComponentTypeApplication, BOMRef: "kelp", Name: "kelp", Version: r.version,
			Licenses: &cdx.Licenses{{License: &cdx.License{ID: "Apache-2.0"}}},
			Hashes:   &[]cdx.Hash{{Algorithm: cdx.HashAlgoSHA256, Value: fmt.Sprintf("%x", sha256.Sum256(packed))}},
		},
	}
	bom.Components = &components
	bom.Dependencies = &[]cdx.Dependency{{Ref: "kelp", Dependencies: &refs}}
	return cdx.NewBOMEncoder(out, cdx.BOMFileFormatJSON).SetPretty(true).SetEscapeHTML(false).EncodeVersion(bom, cdx.SpecVersion1_6)
}

// packageComponents reads the list that carry.sh wrote.
func packageComponents(list, distribution string) ([]cdx.Component, error) {
	var components []cdx.Component
	for line := range strings.Lines(list) {
		var kind, name, version, arch, source string
		if _, err := fmt.Sscan(line, &kind, &name, &version, &arch, &source); err != nil {
			return nil, fmt.Errorf("the list of packages: %q: %w", line, err)
		}
		purl := fmt.Sprintf("pkg:%s/%s/%s@%s?%s", kind, distribution, name, url.QueryEscape(version), url.Values{"arch": {arch}, "upstream": {source}}.Encode())
		components = append(components, cdx.Component{
			Type: cdx.ComponentTypeLibrary, BOMRef: purl, PackageURL: purl, Name: name, Version: version,
			// A package's terms differ from file to file, so no one name fits.
			Licenses: &cdx.Licenses{{License: &cdx.License{Name: "as in licenses/" + name}}},
		})
	}
	return components, nil
}

// component names the licences that the files at the module's top state.
func (m module) component() (cdx.Component, error) {
	var ids []string
	for _, n := range m.notices {
		if strings.Contains(n.path, "/") {
			continue
		}
		for _, match := range licensecheck.Scan([]byte(n.text)).Match {
			// A grant of patents is no licence, and has no SPDX name.
			if match.ID != "GooglePatentsFile" {
				ids = append(ids, match.ID)
			}
		}
	}
	if len(ids) == 0 {
		return cdx.Component{}, fmt.Errorf("%s has no licence of a known kind", m.Version)
	}
	slices.Sort(ids)
	var licenses cdx.Licenses
	for _, id := range slices.Compact(ids) {
		licenses = append(licenses, cdx.LicenseChoice{License: &cdx.License{ID: id}})
	}
	purl := fmt.Sprintf("pkg:golang/%s@%s", m.Path, url.QueryEscape(m.Version.Version))
	return cdx.Component{
		Type: cdx.ComponentTypeLibrary, BOMRef: purl, PackageURL: purl, Name: m.Path, Version: m.Version.Version, Licenses: &licenses,
		Properties: &[]cdx.Property{{Name: "kelp:linked-into", Value: strings.Join(m.programs, " ")}},
	}, nil
}

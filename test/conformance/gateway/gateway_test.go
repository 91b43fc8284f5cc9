// Package gateway is the program that runs Gateway API's conformance suite. It is a
// module of its own, so that kelp does not depend on what the suite needs.
package gateway

import (
	"flag"
	"fmt"
	"testing"

	"sigs.k8s.io/gateway-api/conformance"
	"sigs.k8s.io/gateway-api/conformance/tests"
	"sigs.k8s.io/gateway-api/conformance/utils/suite"
)

var listCore = flag.Bool("list-core", false, "run nothing, and print the names of the core HTTP tests")

// TestConformance runs the core tests of the profile GATEWAY-HTTP.
func TestConformance(t *testing.T) {
	core := suite.GatewayHTTPConformanceProfile.CoreFeatures
	if *listCore {
		for _, test := range tests.ConformanceTests {
			if core.HasAll(test.Features...) {
				fmt.Println("core", test.ShortName)
			}
		}
		return
	}
	options := conformance.DefaultOptions(t)
	options.SupportedFeatures = core.UnsortedList()
	conformance.RunConformanceWithOptions(t, options)
}

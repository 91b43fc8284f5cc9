package config

import "testing"

func TestComponentsDiffer(t *testing.T) {
	for want, configs := range map[bool][]Config{
		false: {{}, {Nodes: Nodes{Count: 2}}, {Mounts: []Mount{{Host: "/a"}}}, {APIServer: APIServer{Port: 1}}, {FeatureGates: map[string]bool{}}},
		true: {
			{FeatureGates: map[string]bool{"A": true}}, {APIServer: APIServer{Flags: Flags{"v": "2"}}},
			{Scheduler: Component{Flags: Flags{"v": "2"}}}, {KubeProxy: KubeProxy{Config: map[string]any{"mode": "ipvs"}}},
		},
	} {
		for _, c := range configs {
			if ComponentsDiffer(Config{}, c) != want || ComponentsDiffer(c, Config{}) != want {
				t.Errorf("want %t for %+v", want, c)
			}
		}
	}
}

package dns

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"

	"github.com/coredns/caddy/caddyfile"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"kelp/internal/contract/nodefs"
)

const (
	// k3sFolder is where the ConfigMap's text expects its own files, and customFolder where they are.
	k3sFolder    = "/etc/coredns/custom"
	customFolder = nodefs.Run + "/coredns"
)

// followCustom applies the ConfigMap nodefs.CustomDNS as k3s reads it: a key *.override
// goes into the main server block, and a key *.server holds further blocks.
func (s *Server) followCustom(ctx context.Context, api kubernetes.Interface, events record.EventRecorder) error {
	apply := func(obj any) {
		custom := obj.(*corev1.ConfigMap)
		if maps.Equal(custom.Data, s.custom) {
			return
		}
		if err := s.reload(custom.Data); err != nil {
			klog.ErrorS(err, "Cannot apply the ConfigMap "+nodefs.CustomDNS)
			events.Eventf(custom, corev1.EventTypeWarning, "InvalidDNSConfig", "the node %s keeps its earlier DNS settings: %s",
				s.node.Name, strings.ReplaceAll(err.Error(), customFolder+"/", ""))
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(api.CoreV1().RESTClient(), "configmaps", metav1.NamespaceSystem, fields.OneTermEqualSelector("metadata.name", nodefs.CustomDNS)),
		ObjectType:    &corev1.ConfigMap{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: apply, UpdateFunc: func(_, obj any) { apply(obj) }, DeleteFunc: func(any) { apply(&corev1.ConfigMap{}) }},
	})
	informer.RunWithContext(ctx)
	return nil
}

// reload replaces the running configuration, with no query lost. If it fails, the old one stays.
func (s *Server) reload(custom map[string]string) error {
	if err := s.writeCustom(custom); err != nil {
		return err
	}
	if s.custom == nil {
		s.instance.OnShutdown = nil // It would stop the kubernetes plugin, which goes on.
	}
	next, err := s.instance.Restart(corefile(s.node, "cluster\nimport "+customFolder+"/*.override", "import "+customFolder+"/*.server"))
	if next == nil {
		err = errors.New("a plugin has panicked; see kelp logs node")
	}
	if err != nil {
		// Some plugins read their files again and again.
		return errors.Join(errors.New(strings.TrimPrefix(err.Error(), "starting with listener file descriptors: ")), s.writeCustom(s.custom))
	}
	s.instance, s.custom = next, custom
	return nil
}

func (s *Server) writeCustom(custom map[string]string) error {
	if err := errors.Join(os.RemoveAll(customFolder), os.Mkdir(customFolder, 0o700)); err != nil {
		return err
	}
	for key, text := range custom {
		text = strings.ReplaceAll(strings.TrimPrefix(text, "\uFEFF"), k3sFolder, customFolder)
		if strings.HasSuffix(key, ".server") {
			text = addToEachBlock(text, bind(s.node))
		}
		// The API allows no key that could leave the folder.
		if err := os.WriteFile(filepath.Join(customFolder, key), []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}

// addToEachBlock adds a last line to each server block of a Corefile.
func addToEachBlock(text, line string) string {
	var out strings.Builder
	tokens := caddyfile.NewDispenser("", strings.NewReader(text))
	for depth, at := 0, 1; tokens.Next(); at += strings.Count(tokens.Val(), "\n") {
		for ; at < tokens.Line(); at++ {
			out.WriteByte('\n')
		}
		token := tokens.Val()
		switch {
		case token == "{":
			depth++
		case token == "}":
			if depth--; depth == 0 {
				fmt.Fprintf(&out, "\n%s\n", line)
			}
		case token == "" || strings.ContainsAny(token, " \t\n#\""):
			token = `"` + strings.ReplaceAll(token, `"`, `\"`) + `"`
		}
		out.WriteString(token + " ")
	}
	return out.String()
}

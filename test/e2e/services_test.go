//go:build e2e

package e2e

import (
	_ "embed"
	"flag"
	"fmt"
	"strings"
	"testing"

	"kelp/test/images"
)

//go:embed testdata/services.yaml
var services string

var everyMode = flag.Bool("every-mode", false, "run real services in each mode of isolation, and not only in gVisor with hostUsers: false")

func TestRealServicesKeepEveryRow(t *testing.T) {
	t.Parallel()
	tried := modes[3:]
	if *everyMode {
		tried = modes
	}
	check(t, reg.Push(t.Context(), images.Redis))
	s := newCluster(t, clusterSpec{config: "gvisor:\n  userNamespaceAnnotation: {enabled: true}\n"})
	s.apply(inEach(tried, "---\n"+strings.NewReplacer(
		"$RESTRICTED_POD", "securityContext: {runAsNonRoot: true, runAsUser: 999, runAsGroup: 999, fsGroup: 999, "+
			"fsGroupChangePolicy: OnRootMismatch, seccompProfile: {type: RuntimeDefault}}",
		"$RESTRICTED", "securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}",
	).Replace(services)))

	// use checks that each earlier call's data is there, and adds to it.
	calls, backups := 0, 0
	use := func(s terminal) {
		s.t.Helper()
		calls++
		for _, m := range tried {
			exec := "kubectl -n " + m.name + " exec "
			// The sidecar comes through the socket in an emptyDir.
			sql := exec + "pg-0 -c sidecar -- psql -U postgres -qAt -c "
			s.eventually(sql + "'create table if not exists t (x text)'")
			s.equals(sql+`"insert into t select 'row' from generate_series(1, 1000); select count(*) from t"`, fmt.Sprint(1000*calls))
			s.eventually(exec+"web-0 -c client -- wget -qO- http://127.0.0.1:8080", "served by nginx")
			redis := exec + `web-0 -c client -- sh -c '(echo %s; echo quit; sleep 1) | timeout 20 nc redis 6379'`
			s.eventually(fmt.Sprintf(redis, "ping"), "PONG")
			s.prints(fmt.Sprintf(redis, "rpush rows row"), fmt.Sprintf(":%d\r", calls))
		}
	}
	backUp := func(s terminal) {
		s.t.Helper()
		backups++
		job := fmt.Sprint("backup-", backups)
		s.run(inEach(tried, "kubectl -n $MODE create job --from cronjob/backup "+job))
		for _, m := range tried {
			s.await("-n " + m.name + " --for=condition=Complete job/" + job)
			s.equals("kubectl -n "+m.name+" logs job/"+job, fmt.Sprintf("%d\n%d", 1000*calls, backups))
		}
	}

	s.step("the first start", func(s terminal) {
		use(s)
		backUp(s)
		for _, m := range tried {
			s.fails("kubectl -n "+m.name+" exec web-0 -c client -- nc -w 2 pg 5432", "timed out")
		}
	})
	s.step("the pods are deleted", func(s terminal) {
		s.run("kubectl delete pod -A -l 'app in (pg, redis, web)'")
		use(s)
	})
	s.step("down and up", func(s terminal) {
		s.run("kelp down; " + upCommand)
		use(s)
	})
	s.step("a snapshot and a restore", func(s terminal) {
		s.run(fmt.Sprintf("kelp snapshot save --volumes all.kelp; kelp delete --yes; kelp snapshot restore --timeout %v --config kelp.yaml all.kelp", patience))
		use(s)
		backUp(s)
	})
}

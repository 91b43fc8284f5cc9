// The recording rules of kubernetes-mixin, and the expressions of its compute-resources
// dashboards by name. jsonnet's search path must have the mixin's folder.
local mixin = (import 'config.libsonnet') + (import 'rules/rules.libsonnet');
local dashboards = {
  cluster: import 'dashboards/resources/queries/cluster.libsonnet',
  'multi-cluster': import 'dashboards/resources/queries/multi-cluster.libsonnet',
  namespace: import 'dashboards/resources/queries/namespace.libsonnet',
  node: import 'dashboards/resources/queries/node.libsonnet',
  'nodes-overview': import 'dashboards/resources/queries/nodes-overview.libsonnet',
  pod: import 'dashboards/resources/queries/pod.libsonnet',
  workload: import 'dashboards/resources/queries/workload.libsonnet',
  'workload-namespace': import 'dashboards/resources/queries/workload-namespace.libsonnet',
};
local list(value) = if std.isArray(value) then value else [value];
{
  rules: mixin.prometheusRules,
  expressions: {
    [dashboard + '/' + name]: list(dashboards[dashboard][name](mixin._config))
    for dashboard in std.objectFields(dashboards)
    for name in std.objectFieldsAll(dashboards[dashboard])
  },
}

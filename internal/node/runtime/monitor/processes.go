package monitor

// PIDs lists the processes of all containers and gVisor sandboxes.
func (m *Monitor) PIDs() (pids []int) {
	m.census.Update()
	for _, c := range m.all(func(c *container) bool { return c.Sandbox == "" || c.isSandbox() }) {
		pids = append(pids, c.processes.PIDs()...)
	}
	return pids
}

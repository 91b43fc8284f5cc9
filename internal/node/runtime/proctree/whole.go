package proctree

// Whole meters every process of the caller's PID namespace.
type Whole struct{ meter meter }

// Usage reads what they use now. Calls must not overlap.
func (w *Whole) Usage() Usage {
	all := descendants(1)
	return Usage{Work: w.meter.work(all), Memory: memoryOf(all)}
}

// Package quota shares a fixed number of slots among sources. No source can take
// them all, and as they run out, the sources that hold the most are refused
// first.
package quota

import (
	"net/netip"
	"sync"
)

// greed is how many slots a source may hold for each that it leaves free.
const greed = 15

// Pool is a set of slots. It is safe for concurrent use.
type Pool struct {
	size int

	mu      sync.Mutex
	used    int
	refused uint64
	held    map[netip.Addr]int
}

// New makes a pool of size slots.
func New(size int) *Pool { return &Pool{size: size, held: map[netip.Addr]int{}} }

// Take gives source a slot, if it is within its share.
func (p *Pool) Take(source netip.Addr) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held[source] >= greed*(p.size-p.used) {
		p.refused++
		return false
	}
	p.held[source]++
	p.used++
	return true
}

// Return gives back a slot that source took.
func (p *Pool) Return(source netip.Addr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.used--
	if p.held[source]--; p.held[source] == 0 {
		delete(p.held, source)
	}
}

// Usage is a pool's state.
type Usage struct {
	Open  int `json:"open"`
	Limit int `json:"limit"`
	// Refused counts the requests that found no slot.
	Refused uint64 `json:"refused"`
}

// Usage reports the pool's state.
func (p *Pool) Usage() Usage {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Usage{p.used, p.size, p.refused}
}

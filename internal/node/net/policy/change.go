package policy

import (
	"iter"
	"maps"
	"reflect"
	"slices"

	"github.com/google/nftables"
)

const (
	// maxMessages fit in a transaction. Without root, the messages and the kernel's
	// answers must each fit in a socket buffer of the usual size.
	maxMessages = 32
	// maxEntries of a set fit in a message, with room for maxMessages of those.
	maxEntries = 32
	// hookPriority is after kube-proxy's filters.
	hookPriority = 10
)

// A message is a step of a change. It adds itself to the next transaction.
type message func(*nftables.Conn) error

// change turns one table into another, in transactions.
type change [][]message

// planChange returns the change from old to next, which for a new table has an empty old.
// At no moment does it let a packet pass that neither table would. Where that would
// take too large a transaction, it reports false.
func planChange(t *nftables.Table, old, next table) (_ change, ok bool) {
	p := planner{t, next}
	var build, hooks, narrow, swap, widen, unlink, remove []message
	for name, c := range sorted(next.chains) {
		if _, exists := old.chains[name]; !exists && c.hook == nil {
			build = append(build, p.addChain(name))
		}
	}
	for name, s := range sorted(next.sets) {
		was, exists := old.sets[name]
		gone, added := p.elements(name, was, s, (*nftables.Conn).SetDeleteElements), p.elements(name, s, was, (*nftables.Conn).SetAddElements)
		switch {
		case !exists:
			build = append(append(build, p.addSet(name)), added...)
		case s.kind.IsMap:
			swap = slices.Concat(swap, gone, added)
		default:
			// A set only ever allows.
			narrow, widen = append(narrow, gone...), append(widen, added...)
		}
	}
	for name, c := range sorted(next.chains) {
		switch was, exists := old.chains[name]; {
		case !exists && c.hook != nil:
			hooks = append(append(hooks, p.addChain(name)), p.addRules(name)...)
		case !exists:
			build = append(build, p.addRules(name)...)
		case !c.digested && !reflect.DeepEqual(was.rules, c.rules):
			swap = append(append(swap, p.onChain(name, (*nftables.Conn).FlushChain)), p.addRules(name)...)
		}
	}
	for name := range sorted(old.chains) {
		if _, stays := next.chains[name]; !stays {
			unlink, remove = append(unlink, p.onChain(name, (*nftables.Conn).FlushChain)), append(remove, p.onChain(name, (*nftables.Conn).DelChain))
		}
	}
	for name := range sorted(old.sets) {
		if _, stays := next.sets[name]; !stays {
			remove = append(remove, func(c *nftables.Conn) error { c.DelSet(&nftables.Set{Table: t, Name: name}); return nil })
		}
	}
	// No packet meets what is built until it is whole, nor what is removed.
	stages := [][]message{append(build, hooks...), narrow, swap, widen, append(unlink, remove...)}
	if all := slices.Concat(narrow, swap, widen); len(all) <= maxMessages {
		stages = slices.Replace(stages, 1, 4, all)
	}
	var c change
	for _, stage := range stages {
		c = slices.AppendSeq(c, slices.Chunk(stage, maxMessages))
	}
	return c, len(swap) <= maxMessages
}

func sorted[V any](m map[string]V) iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		for _, key := range slices.Sorted(maps.Keys(m)) {
			if !yield(key, m[key]) {
				return
			}
		}
	}
}

type planner struct {
	table *nftables.Table
	next  table
}

func (p planner) onChain(name string, do func(*nftables.Conn, *nftables.Chain)) message {
	return func(c *nftables.Conn) error {
		do(c, &nftables.Chain{Table: p.table, Name: name})
		return nil
	}
}

func (p planner) addChain(name string) message {
	return p.onChain(name, func(c *nftables.Conn, chain *nftables.Chain) {
		if hook := p.next.chains[name].hook; hook != nil {
			chain.Type, chain.Hooknum, chain.Priority = nftables.ChainTypeFilter, hook, nftables.ChainPriorityRef(hookPriority)
		}
		c.AddChain(chain)
	})
}

func (p planner) addRules(name string) (messages []message) {
	for _, rule := range p.next.chains[name].rules {
		messages = append(messages, p.onChain(name, func(c *nftables.Conn, chain *nftables.Chain) {
			c.AddRule(&nftables.Rule{Table: p.table, Chain: chain, Exprs: rule})
		}))
	}
	return messages
}

func (p planner) set(name string) *nftables.Set {
	s := p.next.sets[name].kind
	s.Table, s.Name = p.table, name
	return &s
}

func (p planner) addSet(name string) message {
	return func(c *nftables.Conn) error { return c.AddSet(p.set(name), nil) }
}

// elements adds or deletes those that s has and other lacks.
func (p planner) elements(name string, s, other set, do func(*nftables.Conn, *nftables.Set, []nftables.SetElement) error) (messages []message) {
	var only [][]nftables.SetElement
	for key, e := range s.entries {
		if _, shared := other.entries[key]; !shared {
			only = append(only, e)
		}
	}
	slices.SortFunc(only, func(a, b []nftables.SetElement) int { return slices.Compare(a[0].Key, b[0].Key) })
	for part := range slices.Chunk(only, maxEntries) {
		messages = append(messages, func(c *nftables.Conn) error { return do(c, p.set(name), slices.Concat(part...)) })
	}
	return messages
}

// run stops at the first transaction that fails.
func (c change) run(conn *nftables.Conn) error {
	for _, transaction := range c {
		for _, add := range transaction {
			if err := add(conn); err != nil {
				return err
			}
		}
		if err := conn.Flush(); err != nil {
			return err
		}
	}
	return nil
}

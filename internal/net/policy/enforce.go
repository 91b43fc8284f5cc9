package policy

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"kelp/internal/net/nft"
)

const tablePrefix = "kelp-policy-"

// enforcer puts rulesets in force. A ruleset can be too large for one
// transaction, so each becomes a new table beside the old one, which goes only
// once the new one is hooked. Whenever the process dies, a packet meets the old
// rules, the new, or both.
type enforcer struct {
	// current is what the kernel has, or nil if that is not known.
	current *ruleset
	// table is empty if no pod is isolated: packets then pay nothing.
	table string
}

func (e *enforcer) apply(ctx context.Context, rs ruleset) error {
	if e.current != nil && reflect.DeepEqual(*e.current, rs) {
		return nil
	}
	e.current, e.table = nil, ""
	tables, err := nft.Tables(ctx)
	if err != nil {
		return err
	}
	var old []string
	next := 1
	for _, name := range tables {
		if number, ok := strings.CutPrefix(name, tablePrefix); ok {
			if n, err := strconv.Atoi(number); err == nil {
				old, next = append(old, name), max(next, n+1)
			}
		}
	}
	table := ""
	if len(rs.guards) > 0 {
		table = fmt.Sprint(tablePrefix, next)
		body, hooks := render(rs, table)
		if err = body.Run(ctx); err == nil {
			err = hooks.Run(ctx)
		}
		if err != nil {
			// So that retries do not pile up halves. The next success would remove it too.
			_ = deleteTables(ctx, table)
			return err
		}
	}
	if err := deleteTables(ctx, old...); err != nil {
		return err
	}
	e.current, e.table = &rs, table
	return nil
}

// verify makes the next apply start afresh if the table was deleted.
func (e *enforcer) verify(ctx context.Context) {
	if e.table != "" {
		if tables, err := nft.Tables(ctx); err != nil || !slices.Contains(tables, e.table) {
			e.current = nil
		}
	}
}

func deleteTables(ctx context.Context, names ...string) error {
	var s nft.Script
	for _, name := range names {
		s.Add("delete table inet %s", name)
	}
	return s.Run(ctx)
}

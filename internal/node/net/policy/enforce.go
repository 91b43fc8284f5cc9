package policy

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"kelp/internal/node/net/nft"
)

const tablePrefix = "kelp-policy-"

// enforcer puts rulesets in force. A ruleset can be too large for one
// transaction, so each becomes a new table beside the old one, which goes only
// once the new one is hooked. Whenever the process dies, a packet meets the old
// rules, the new, or both.
type enforcer struct {
	// current is what the kernel has, or nil if that is not known.
	current *ruleset
	// tables are the numbers of the kernel's tables, while current is known.
	// There is none if no pod is isolated: packets then pay nothing.
	tables []int
}

func tableName(number int) string { return fmt.Sprint(tablePrefix, number) }

func (e *enforcer) apply(ctx context.Context, rs ruleset) (err error) {
	old := e.tables
	if e.current == nil {
		if old, err = listTables(ctx); err != nil {
			return err
		}
	} else if reflect.DeepEqual(*e.current, rs) {
		return nil
	}
	e.current, e.tables = nil, nil
	if len(rs.guards) > 0 {
		next := slices.Max(append(old, 0)) + 1
		if err := render(rs, tableName(next)).Run(ctx); err != nil {
			// So that retries do not pile up halves. The next success would remove it too.
			_ = deleteTables(ctx, next)
			return err
		}
		e.tables = []int{next}
	}
	// Not in the same transaction: a packet could pass the new table before it and the old one after.
	if err := deleteTables(ctx, old...); err != nil {
		return err
	}
	e.current = &rs
	return nil
}

// verify makes the next apply start afresh if the table was deleted.
func (e *enforcer) verify(ctx context.Context) {
	if len(e.tables) > 0 {
		if tables, err := listTables(ctx); err != nil || !slices.Equal(tables, e.tables) {
			e.current = nil
		}
	}
}

func listTables(ctx context.Context) ([]int, error) {
	names, err := nft.Tables(ctx)
	var numbers []int
	for _, name := range names {
		if n, err := strconv.Atoi(strings.TrimPrefix(name, tablePrefix)); err == nil && name == tableName(n) {
			numbers = append(numbers, n)
		}
	}
	return numbers, err
}

func deleteTables(ctx context.Context, numbers ...int) error {
	var s nft.Script
	for _, n := range numbers {
		// Deleting alone would fail for a table that is gone.
		s.Add("add table inet %s", tableName(n))
		s.Add("delete table inet %s", tableName(n))
	}
	return s.Run(ctx)
}

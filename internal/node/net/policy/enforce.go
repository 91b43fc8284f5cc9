package policy

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"k8s.io/klog/v2"
)

const (
	tablePrefix = "kelp-policy-"
	// kernelTime bounds a change, in case an answer of the kernel's is lost.
	kernelTime = 2 * time.Minute
)

// enforcer puts rulesets in force. It changes its table in place, by netlink: the nft
// program would first read every table, and kube-proxy's can be very large. Where that
// cannot be done safely, it builds a new table beside the old one, which goes only once
// the new one is hooked. So whenever the process dies, no packet passes that neither
// the old rules nor the new would allow.
type enforcer struct {
	// current is what the kernel has, or nil if that is not known.
	current *ruleset
	// rendered is current's table, and number its number. That is 0 if no pod is
	// isolated: there is then no table, and packets pay nothing.
	rendered table
	number   int
}

func kernelTable(number int) *nftables.Table {
	return &nftables.Table{Name: fmt.Sprint(tablePrefix, number), Family: nftables.TableFamilyINet}
}

// withKernel uses one socket for all that do does, since closing one can take a while.
func withKernel(do func(*nftables.Conn) error) error {
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		return c.SetDeadline(time.Now().Add(kernelTime))
	}))
	if err == nil {
		err = errors.Join(do(conn), conn.CloseLasting())
	}
	if err != nil {
		return fmt.Errorf("nftables: %w", err)
	}
	return nil
}

func (e *enforcer) apply(rs ruleset) error {
	if e.current != nil && reflect.DeepEqual(*e.current, rs) {
		return nil
	}
	was, next := *e, enforcer{current: &rs}
	*e = enforcer{}
	if len(rs.guards) > 0 {
		next.rendered = render(rs)
	}
	if was.number == 0 || len(rs.guards) == 0 || !next.amend(was) {
		if err := next.replace(); err != nil {
			return err
		}
	}
	*e = next
	return nil
}

// amend reports whether it has changed the table of was in place.
func (e *enforcer) amend(was enforcer) bool {
	c, ok := planChange(kernelTable(was.number), was.rendered, e.rendered)
	if !ok {
		return false
	} else if err := withKernel(c.run); err != nil {
		klog.Background().Error(err, "Cannot change the network policy rules in place; replacing them")
		return false
	}
	e.number = was.number
	return true
}

func (e *enforcer) replace() error {
	old, err := listTables()
	if err != nil {
		return err
	}
	if len(e.current.guards) > 0 {
		e.number = slices.Max(append(old, 0)) + 1
		c, _ := planChange(kernelTable(e.number), table{}, e.rendered)
		err := withKernel(func(conn *nftables.Conn) error {
			conn.CreateTable(kernelTable(e.number))
			return c.run(conn)
		})
		if err != nil {
			// So that retries do not pile up halves. The next success would remove it too.
			_ = deleteTables(e.number)
			return err
		}
	}
	// Not in the same transaction: a packet could pass the new table before it and the old one after.
	return deleteTables(old...)
}

// verify makes the next apply start afresh if the table was deleted.
func (e *enforcer) verify() {
	if e.number != 0 {
		if tables, err := listTables(); err != nil || !slices.Equal(tables, []int{e.number}) {
			*e = enforcer{}
		}
	}
}

func listTables() (numbers []int, _ error) {
	err := withKernel(func(conn *nftables.Conn) error {
		tables, err := conn.ListTablesOfFamily(nftables.TableFamilyINet)
		for _, t := range tables {
			if n, err := strconv.Atoi(strings.TrimPrefix(t.Name, tablePrefix)); err == nil && t.Name == kernelTable(n).Name {
				numbers = append(numbers, n)
			}
		}
		return err
	})
	return numbers, err
}

func deleteTables(numbers ...int) error {
	if len(numbers) == 0 {
		return nil
	}
	return withKernel(func(conn *nftables.Conn) (err error) {
		for _, n := range numbers {
			// Deleting alone would fail for a table that is gone.
			conn.DelTable(conn.AddTable(kernelTable(n)))
			err = errors.Join(err, conn.Flush())
		}
		return err
	})
}

package keeper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/wire"
)

// editTime is how long a command may keep others from the settings and say
// nothing, as one does that was suspended.
const editTime = 2 * time.Minute

// edit is what a command sends after opSettings. Each gets a reply.
type edit struct {
	Step     plan.Step `json:"step"`
	Settings Settings  `json:"settings"`
}

var editFormat = wire.Format[edit]{MaxBytes: 256 << 20}

// serveEditor answers opSettings.
func (k *keeper) serveEditor(conn net.Conn) error {
	k.editor <- struct{}{}
	defer func() { <-k.editor }()
	k.mu.Lock()
	answer, wasUp := reply{Settings: new(k.settings)}, k.wasUp
	k.mu.Unlock()
	if !wasUp {
		return errors.New("the node is still starting")
	}
	for edits := editFormat.NewReader(conn); ; {
		if errors.Join(conn.SetDeadline(time.Now().Add(editTime)), replyFormat.Write(conn, answer)) != nil {
			return nil
		}
		e, err := edits.Read()
		if err != nil {
			return err
		}
		answer = reply{}
		if err := k.changeSettings(e.Step, e.Settings); err != nil {
			answer.Error = err.Error()
		}
	}
}

// SettingsEditor changes a running node's settings. Until it is closed, no other command can.
type SettingsEditor struct {
	// Before are the settings that were in force when it was opened.
	Before Settings
	conn   net.Conn
}

// EditSettings waits for its turn. The keeper's Status must have a Revision.
func (c Client) EditSettings(ctx context.Context) (_ *SettingsEditor, err error) {
	var e SettingsEditor
	if e.conn, err = c.call(ctx, request{Op: opSettings}, func(r reply) bool { e.Before = *r.Settings; return false }); err != nil {
		return nil, err
	}
	return &e, nil
}

// Do takes a step, and returns once every part has acknowledged it. An Apply
// that fails leaves the old settings in force. If ctx ends, the editor is closed.
func (e *SettingsEditor) Do(ctx context.Context, step plan.Step, s Settings) error {
	defer context.AfterFunc(ctx, func() { e.conn.Close() })()
	var r reply
	err := editFormat.Write(e.conn, edit{step, s})
	if err == nil {
		r, err = replyFormat.Read(e.conn)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return fmt.Errorf("%s has hung up: %w", processName(Keeper), err)
	case r.Error != "":
		return errors.New(r.Error)
	}
	return nil
}

// Close lets other commands have their turn.
func (e *SettingsEditor) Close() error { return e.conn.Close() }

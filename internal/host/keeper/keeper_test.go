package keeper

import (
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"kelp/internal/host/state"
)

func TestAStopIsNoFailure(t *testing.T) {
	broken := errors.New("broken")
	during := func(err error) error { return fmt.Errorf("start: %w", err) }
	for _, c := range []struct{ cause, ended, want error }{
		{errStop, errStop, nil},
		{errStop, during(errStop), nil},
		{errKill, during(context.Canceled), nil},
		{errStop, broken, broken},
		{broken, during(context.Canceled), broken},
	} {
		ctx, end := context.WithCancelCause(t.Context())
		end(c.cause)
		if got := failure(ctx, c.ended); !errors.Is(got, c.want) {
			t.Errorf("%v after %v: got %v, want %v", c.ended, c.cause, got, c.want)
		}
	}
}

func TestAKubeconfigIsRecordedOnceTheDiskAllows(t *testing.T) {
	c := state.Cluster{Home: state.Home(t.TempDir()), Name: "kelp"}
	k := &keeper{launch: Launch{Cluster: c}}
	if k.recordKubeconfig("/config", []byte("ca")) == nil {
		t.Fatal("it was saved in a folder that is not there")
	}
	if err := errors.Join(os.MkdirAll(c.Dir(), 0o700), k.recordKubeconfig("/config", []byte("ca"))); err != nil || !c.Exists() {
		t.Errorf("the second try saved nothing: %v", err)
	}
}

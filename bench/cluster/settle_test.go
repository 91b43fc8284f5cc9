package main

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestSettleWaitsOutAPlateau(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A process holds its garbage for 8 s, and then releases it in two steps.
		began := time.Now()
		got, err := settle(t.Context(), 10*time.Second, func() (float64, error) {
			switch age := time.Since(began).Seconds(); {
			case age < 8:
				return 320, nil
			case age < 12:
				return 230, nil
			default:
				return 200 + (age-12)/4, nil
			}
		})
		if took := time.Since(began); err != nil || got != 202.5 || took != 22*time.Second {
			t.Errorf("got %v MB after %v (%v), want 202.5 after 22s", got, took, err)
		}
	})
}

func TestSettleGivesNoFigureForMemoryThatSwings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		readings := 0
		got, err := settle(t.Context(), 10*time.Second, func() (float64, error) {
			readings++
			return float64(200 + 10*(readings%5)), nil
		})
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v MB (%v), want a timeout", got, err)
		}
	})
}

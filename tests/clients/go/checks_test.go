package clients

import (
	"fmt"
	"reflect"
	"sort"
	"sync"
	"testing"
	"time"
)

// Only a broken broker reaches this. It outlasts the client's 30 s timers, which cannot be shortened,
// but not the 120 s after which a broker drops a silent member.
const patience = 75 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func differs[T any](what string, got, want T) error {
	if reflect.DeepEqual(got, want) {
		return nil
	}
	return fmt.Errorf("%s: got %v, want %v", what, got, want)
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	must(t, differs(what, got, want))
}

// eventually repeats the check until it passes, or fails the test with its last error.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("gave up after %v: %v", patience, err)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// A journal collects values from the client's goroutines.
type journal[T any] struct {
	mutex   sync.Mutex
	entries []T
}

func (j *journal[T]) add(entry T) {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	j.entries = append(j.entries, entry)
}

func (j *journal[T]) all() []T {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	return append([]T(nil), j.entries...)
}

// await returns all entries, once there are at least this many.
func (j *journal[T]) await(t *testing.T, count int) []T {
	t.Helper()
	eventually(t, func() error {
		if got := len(j.all()); got < count {
			return fmt.Errorf("got %d of %d", got, count)
		}
		return nil
	})
	return j.all()
}

func each[T, U any](values []T, convert func(T) U) []U {
	var converted []U
	for _, value := range values {
		converted = append(converted, convert(value))
	}
	return converted
}

func sorted(values []string) []string {
	values = append([]string(nil), values...)
	sort.Strings(values)
	return values
}

func set(values []string) map[string]bool {
	members := map[string]bool{}
	for _, value := range values {
		members[value] = true
	}
	return members
}

// numbered returns texts that sort in the order of their numbers.
func numbered(prefix string, count int) []string {
	texts := make([]string, count)
	for i := range texts {
		texts[i] = fmt.Sprintf("%s-%03d", prefix, i)
	}
	return texts
}

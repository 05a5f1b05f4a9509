package clients

import (
	"strconv"
	"testing"
	"time"

	"github.com/apache/rocketmq-client-go/v2/primitive"
)

const delay = 5 * time.Second

func TestDelayLevel(t *testing.T) {
	expectDelay(t, func(m *primitive.Message) { m.WithDelayTimeLevel(2) })
}

func TestTimerInSeconds(t *testing.T) {
	expectDelay(t, func(m *primitive.Message) { m.WithProperty("TIMER_DELAY_SEC", "5") })
}

func TestTimerAtAnInstant(t *testing.T) {
	expectDelay(t, func(m *primitive.Message) {
		m.WithProperty("TIMER_DELIVER_MS", strconv.FormatInt(time.Now().Add(delay).UnixMilli(), 10))
	})
}

func expectDelay(t *testing.T, postpone func(*primitive.Message)) {
	t.Parallel()
	topic, sender := newTopic(t, 4), newProducer(t)
	reader := join(t, subscription{topic: topic})
	sent := message(topic, "later").WithTag("reminder")
	due := time.Now().Add(delay)
	postpone(sent)

	result := send(t, sender, sent)

	got := reader.await(t, 1)[0]
	notBefore(t, got, due)
	equal(t, "body", string(got.Body), "later")
	equal(t, "id", got.MsgId, result.MsgID)
	equal(t, "tag", got.GetTags(), "reminder")
	equal(t, "topic", got.Topic, topic)
}

// The broker shares this clock, and reads it in whole milliseconds.
func notBefore(t *testing.T, d delivery, due time.Time) {
	t.Helper()
	if early := due.UnixMilli() - d.at.UnixMilli(); early > 0 {
		t.Fatalf("%q came %d ms early", d.Body, early)
	}
}

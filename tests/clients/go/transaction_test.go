//go:build !tls

// The commit of the client that has TLS has renamed a constant that these tests use.

package clients

import (
	"sync/atomic"
	"testing"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// A bank commits the payments whose body is "good", and rolls back the rest.
type bank struct {
	topic  string
	sender rocketmq.TransactionProducer
	reader *member
	// While this is set, the outcome of every payment is unknown.
	undecided atomic.Bool
	checks    journal[*primitive.MessageExt]
}

func newBank(t *testing.T) *bank {
	t.Helper()
	b, instance := &bank{topic: newTopic(t, 1)}, unique("bank")
	var err error
	b.sender, err = rocketmq.NewTransactionProducer(b, producerOptions(producer.WithInstanceName(instance))...)
	must(t, err)
	start(t, b.sender)
	announce(t, instance)
	b.reader = join(t, subscription{topic: b.topic})
	return b
}

func (b *bank) ExecuteLocalTransaction(m *primitive.Message) primitive.LocalTransactionState {
	switch {
	case b.undecided.Load():
		return primitive.UnknowState
	case string(m.Body) == "good":
		return primitive.CommitMessageState
	default:
		return primitive.RollbackMessageState
	}
}

func (b *bank) CheckLocalTransaction(m *primitive.MessageExt) primitive.LocalTransactionState {
	defer b.checks.add(m)
	return b.ExecuteLocalTransaction(&m.Message)
}

// pay returns the message's id.
func (b *bank) pay(t *testing.T, body string) string {
	t.Helper()
	result, err := b.sender.SendMessageInTransaction(ctx, message(b.topic, body))
	must(t, err)
	equal(t, "send status", result.Status, primitive.SendOK)
	return result.MsgID
}

// expect waits for these messages and no others. RocketMQ repeats one that it checks twice.
func (b *bank) expect(t *testing.T, ids ...string) {
	t.Helper()
	eventually(t, func() error {
		return differs("ids", set(each(b.reader.all(), func(d delivery) string { return d.MsgId })), set(ids))
	})
}

func TestOnlyACommittedMessageIsDelivered(t *testing.T) {
	t.Parallel()
	b := newBank(t)

	b.pay(t, "bad")
	committed := b.pay(t, "good")
	// From here on a check settles nothing, so it cannot stand in for the producer's own decision.
	b.undecided.Store(true)

	b.expect(t, committed)
	equal(t, "body", string(b.reader.all()[0].Body), "good")
}

func TestBrokerChecksBackUntilTheOutcomeIsKnown(t *testing.T) {
	t.Parallel()
	b := newBank(t)
	b.undecided.Store(true)

	bad, good := b.pay(t, "bad"), b.pay(t, "good")

	eventually(t, func() error {
		checked := each(b.checks.all(), func(m *primitive.MessageExt) string {
			return m.Topic + " " + m.MsgId + " " + string(m.Body)
		})
		return differs("checks", set(checked), set([]string{b.topic + " " + bad + " bad", b.topic + " " + good + " good"}))
	})
	equal(t, "deliveries while undecided", len(b.reader.all()), 0)

	b.undecided.Store(false)
	b.expect(t, good)
	last := b.pay(t, "good")
	b.expect(t, good, last)
}

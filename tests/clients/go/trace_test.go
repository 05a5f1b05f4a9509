package clients

import (
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestSendingAndConsumingAreTraced(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1)
	tracing := &primitive.TraceConfig{Access: primitive.Local, Resolver: resolver()}
	join(t, subscription{topic: topic, options: []consumer.Option{consumer.WithTrace(tracing)}})

	result := send(t, newProducer(t, producer.WithTrace(tracing)), message(topic, "follow me"))

	equal(t, "tracing is on", result.TraceOn, true)
	traces := join(t, subscription{topic: "RMQ_SYS_TRACE_TOPIC"})
	eventually(t, func() error {
		return differs("traced events", eventsOf(result.MsgID, traces.all()), set([]string{"Pub", "SubBefore", "SubAfter"}))
	})
}

// eventsOf returns the kinds of the entries that name the message. Other clients write to the topic too.
func eventsOf(id string, traces []delivery) map[string]bool {
	kinds := map[string]bool{}
	for _, trace := range traces {
		if !strings.Contains(trace.GetKeys(), id) {
			continue
		}
		for _, entry := range strings.Split(string(trace.Body), "\x02") {
			if fields := strings.Split(entry, "\x01"); set(fields)[id] {
				kinds[fields[0]] = true
			}
		}
	}
	return kinds
}

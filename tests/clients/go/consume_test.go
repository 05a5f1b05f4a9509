package clients

import (
	"context"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestTagsSelectMessages(t *testing.T) {
	t.Parallel()
	topic, sender := newTopic(t, 1), newProducer(t)
	reader := join(t, subscription{
		topic:    topic,
		selector: consumer.MessageSelector{Type: consumer.TAG, Expression: "red || blue"},
	})

	send(t, sender, message(topic, "untagged"))
	for _, tag := range []string{"red", "green", "reddish", "blue"} {
		send(t, sender, message(topic, tag).WithTag(tag))
	}

	equal(t, "bodies", bodies(reader.await(t, 2)), []string{"red", "blue"})
}

// The client does not filter again, and its pulls claim to be by tag.
func TestSQL92SelectsMessages(t *testing.T) {
	t.Parallel()
	topic, sender := newTopic(t, 1), newProducer(t)
	reader := join(t, subscription{
		topic:    topic,
		selector: consumer.MessageSelector{Type: consumer.SQL92, Expression: "TAGS = 'sale' AND price > 9"},
	})

	send(t, sender, with(message(topic, "cheap"), "price", "9").WithTag("sale"))
	send(t, sender, with(message(topic, "dear"), "price", "10").WithTag("sale"))
	send(t, sender, with(message(topic, "other tag"), "price", "10").WithTag("refund"))
	send(t, sender, message(topic, "no price").WithTag("sale"))
	send(t, sender, with(message(topic, "dearer"), "price", "100").WithTag("sale"))

	equal(t, "bodies", bodies(reader.await(t, 2)), []string{"dear", "dearer"})
}

func TestBroadcastReachesEveryMember(t *testing.T) {
	t.Parallel()
	topic, sent := newTopic(t, 4), numbered("news", 12)
	broadcast := subscription{
		topic:   topic,
		group:   unique("group"),
		options: []consumer.Option{consumer.WithConsumerModel(consumer.BroadCasting)},
	}
	members := []*member{join(t, broadcast), join(t, broadcast)}

	sendEach(t, newProducer(t), topic, sent)

	for _, m := range members {
		equal(t, "bodies", sorted(bodies(m.await(t, len(sent)))), sent)
	}
}

func TestOrderlyConsumerKeepsEachKeyInOrderThroughAFailure(t *testing.T) {
	t.Parallel()
	topic, keys := newTopic(t, 4), numbered("key", 6)
	sender := newProducer(t, producer.WithQueueSelector(producer.NewHashQueueSelector()))
	reader := join(t, subscription{
		topic:   topic,
		options: []consumer.Option{consumer.WithConsumerOrder(true)},
		listener: func(_ context.Context, m *primitive.MessageExt) consumer.ConsumeResult {
			if string(m.Body) == "paid" && m.ReconsumeTimes == 0 {
				return consumer.SuspendCurrentQueueAMoment
			}
			return consumer.ConsumeSuccess
		},
	})

	for _, step := range []string{"placed", "paid", "shipped"} {
		for _, key := range keys {
			send(t, sender, message(topic, step).WithShardingKey(key))
		}
	}

	want := []string{"placed", "paid", "paid", "shipped"}
	steps := map[string][]string{}
	for _, d := range reader.await(t, len(want)*len(keys)) {
		steps[d.GetShardingKey()] = append(steps[d.GetShardingKey()], string(d.Body))
	}
	for _, key := range keys {
		equal(t, "steps of "+key, steps[key], want)
	}
}

// The client never unregisters, so the closed connection is all that the broker has to go by.
func TestClosingLeavesTheGroup(t *testing.T) {
	t.Parallel()
	topic, group := newTopic(t, 4), unique("group")
	var sizes journal[int]
	watch := func(group, self string, queues []*primitive.MessageQueue, ids []string) []*primitive.MessageQueue {
		sizes.add(len(ids))
		return consumer.AllocateByAveragely(group, self, queues, ids)
	}
	awaitSize := func(want int) {
		t.Helper()
		eventually(t, func() error {
			seen := sizes.await(t, 1)
			return differs("members", seen[len(seen)-1], want)
		})
	}
	stayer := join(t, subscription{topic: topic, group: group, options: []consumer.Option{consumer.WithStrategy(watch)}})
	leaver := join(t, subscription{topic: topic, group: group})
	awaitSize(2)

	must(t, leaver.Shutdown())

	awaitSize(1)
	sent := numbered("after", 8)
	sendEach(t, newProducer(t), topic, sent)
	eventually(t, func() error {
		return differs("bodies", set(bodies(stayer.all())), set(sent))
	})
}

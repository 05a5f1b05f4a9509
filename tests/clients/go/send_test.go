package clients

import (
	"context"
	"strconv"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestSyncSendArrivesWholeWhereItsResultSays(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 4)
	sent := with(message(topic, "h\x00llo, 世界"), "colour", "grün").WithTag("greeting").WithKeys([]string{"a", "b"})
	sent.Flag = 7

	result := send(t, newProducer(t), sent)

	got := read(t, topic, 1)[0]
	equal(t, "body", got.Body, sent.Body)
	equal(t, "tag", got.GetTags(), "greeting")
	equal(t, "keys", strings.Fields(got.GetKeys()), []string{"a", "b"})
	equal(t, "property", got.GetProperty("colour"), "grün")
	equal(t, "flag", got.Flag, 7)
	equal(t, "id", got.MsgId, result.MsgID)
	equal(t, "offset id", got.OffsetMsgId, result.OffsetMsgID)
	equal(t, "queue", *got.Queue, *result.MessageQueue)
	equal(t, "queue offset", got.QueueOffset, result.QueueOffset)
	equal(t, "store host", got.StoreHost, brokerAddress)
}

func TestCompressedBodyIsInflatedAgain(t *testing.T) {
	t.Parallel()
	topic := newTopic(t, 1)
	sent := message(topic, strings.Repeat("squeeze me ", 10_000))

	send(t, newProducer(t), sent)

	equal(t, "compressed", sent.Compress, true)
	equal(t, "same body", string(read(t, topic, 1)[0].Body) == string(sent.Body), true)
}

func TestAsyncSendsAreEachAnsweredWithTheirOwnOffset(t *testing.T) {
	t.Parallel()
	topic, sender, sent := newTopic(t, 1), newProducer(t), numbered("async", 50)

	var answers journal[string]
	for _, body := range sent {
		body := body
		must(t, sender.SendAsync(ctx, func(_ context.Context, result *primitive.SendResult, err error) {
			if err != nil {
				answers.add(err.Error())
			} else {
				answers.add(body + " at " + strconv.FormatInt(result.QueueOffset, 10))
			}
		}, message(topic, body)))
	}

	answered := sorted(answers.await(t, len(sent)))
	stored := each(read(t, topic, len(sent)), func(d delivery) string {
		return string(d.Body) + " at " + strconv.FormatInt(d.QueueOffset, 10)
	})
	equal(t, "answers", answered, sorted(stored))
}

func TestOnewaySendsArrive(t *testing.T) {
	t.Parallel()
	topic, sender, sent := newTopic(t, 4), newProducer(t), numbered("oneway", 20)

	for _, body := range sent {
		must(t, sender.SendOneWay(ctx, message(topic, body)))
	}

	equal(t, "bodies", sorted(bodies(read(t, topic, len(sent)))), sent)
}

func TestBatchBecomesConsecutiveMessagesInOneQueue(t *testing.T) {
	t.Parallel()
	topic, sent := newTopic(t, 4), numbered("entry", 10)
	batch := each(sent, func(body string) *primitive.Message { return message(topic, body).WithTag("tag-" + body) })

	result := send(t, newProducer(t), batch...)

	got := read(t, topic, len(sent))
	equal(t, "bodies", bodies(got), sent)
	equal(t, "offset ids", each(got, func(d delivery) string { return d.OffsetMsgId }),
		strings.Split(result.OffsetMsgID, ","))
	for i, d := range got {
		equal(t, "queue", *d.Queue, *result.MessageQueue)
		equal(t, "queue offset", d.QueueOffset, result.QueueOffset+int64(i))
		equal(t, "tag", d.GetTags(), "tag-"+sent[i])
	}
}

func TestHashSelectorKeepsEachKeyInOneQueue(t *testing.T) {
	t.Parallel()
	topic, keys := newTopic(t, 4), numbered("key", 16)
	sender := newProducer(t, producer.WithQueueSelector(producer.NewHashQueueSelector()))

	const rounds = 3
	queueOf := map[string]int{}
	for round := 0; round < rounds; round++ {
		for _, key := range keys {
			queueOf[key] = send(t, sender, message(topic, key).WithShardingKey(key)).MessageQueue.QueueId
		}
	}

	used := map[int]bool{}
	for _, d := range read(t, topic, rounds*len(keys)) {
		equal(t, "sharding key", d.GetShardingKey(), string(d.Body))
		equal(t, "queue of "+d.GetShardingKey(), d.Queue.QueueId, queueOf[d.GetShardingKey()])
		used[d.Queue.QueueId] = true
	}
	equal(t, "queues in use", len(used), 4)
}

func TestFirstSendCreatesItsTopic(t *testing.T) {
	t.Parallel()
	topic := unique("new")

	send(t, newProducer(t), message(topic, "first"))

	awaitRoute(t, topic)
	equal(t, "bodies", bodies(read(t, topic, 1)), []string{"first"})
}

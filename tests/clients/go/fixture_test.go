package clients

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

var (
	ctx = context.Background()

	runName   = strconv.FormatInt(time.Now().UnixMilli(), 36)
	lastName  atomic.Int32
	adminLock sync.Mutex
)

// unique returns a name that no other test uses, even in an earlier run against the same broker.
func unique(prefix string) string {
	return fmt.Sprintf("go-%s-%s-%d", prefix, runName, lastName.Add(1))
}

func newAdmin(t *testing.T) admin.Admin {
	t.Helper()
	// An admin is named for the instant of its creation, and two of one name share their connections.
	adminLock.Lock()
	defer adminLock.Unlock()
	tool, err := admin.NewAdmin(admin.WithResolver(resolver()))
	must(t, err)
	t.Cleanup(func() { must(t, tool.Close()) })
	return tool
}

func newTopic(t *testing.T, queues int) string {
	t.Helper()
	topic := unique("topic")
	must(t, newAdmin(t).CreateTopic(ctx,
		admin.WithTopicCreate(topic),
		admin.WithBrokerAddrCreate(brokerAddress),
		admin.WithReadQueueNums(queues),
		admin.WithWriteQueueNums(queues)))
	awaitRoute(t, topic)
	return topic
}

// awaitRoute returns the queues that producers may write to.
func awaitRoute(t *testing.T, topic string) (queues []*primitive.MessageQueue) {
	t.Helper()
	tool := newAdmin(t)
	eventually(t, func() (err error) {
		if queues, err = tool.FetchPublishMessageQueues(ctx, topic); err != nil {
			return fmt.Errorf("the route of %s: %w", topic, err)
		}
		return nil
	})
	return queues
}

type service interface {
	Start() error
	Shutdown() error
}

// start runs the client until the end of the test.
func start(t *testing.T, client service) {
	t.Helper()
	must(t, client.Start())
	t.Cleanup(func() { must(t, client.Shutdown()) })
}

func newProducer(t *testing.T, options ...producer.Option) rocketmq.Producer {
	t.Helper()
	sender, err := rocketmq.NewProducer(producerOptions(options...)...)
	must(t, err)
	start(t, sender)
	return sender
}

func message(topic, body string) *primitive.Message {
	return primitive.NewMessage(topic, []byte(body))
}

func with(m *primitive.Message, property, value string) *primitive.Message {
	m.WithProperty(property, value)
	return m
}

// send makes one request, which is a batch if there are several messages.
func send(t *testing.T, sender rocketmq.Producer, messages ...*primitive.Message) *primitive.SendResult {
	t.Helper()
	result, err := sender.SendSync(ctx, messages...)
	must(t, err)
	equal(t, "send status", result.Status, primitive.SendOK)
	return result
}

func sendEach(t *testing.T, sender rocketmq.Producer, topic string, bodies []string) {
	t.Helper()
	for _, body := range bodies {
		send(t, sender, message(topic, body))
	}
}

// A delivery is one call of a listener.
type delivery struct {
	*primitive.MessageExt
	at time.Time
	// As it was during the call: an orderly consumer counts on in the message itself.
	retries int32
}

func bodies(deliveries []delivery) []string {
	return each(deliveries, func(d delivery) string { return string(d.Body) })
}

// A subscription describes a push consumer. Only the topic is required.
type subscription struct {
	topic    string
	group    string
	selector consumer.MessageSelector
	options  []consumer.Option
	listener func(context.Context, *primitive.MessageExt) consumer.ConsumeResult
}

// A member is a running push consumer and all that it was given.
type member struct {
	rocketmq.PushConsumer
	journal[delivery]
}

// join starts a consumer that reads from the first offset, and each queue in its order.
func join(t *testing.T, s subscription) *member {
	t.Helper()
	if s.group == "" {
		s.group = unique("group")
	}
	client, err := rocketmq.NewPushConsumer(append([]consumer.Option{
		consumer.WithNsResolver(resolver()),
		consumer.WithGroupName(s.group),
		consumer.WithInstance(unique("consumer")),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
		consumer.WithConsumeGoroutineNums(1),
	}, s.options...)...)
	must(t, err)

	m := &member{PushConsumer: client}
	must(t, client.Subscribe(s.topic, s.selector,
		func(call context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
			m.add(delivery{batch[0], time.Now(), batch[0].ReconsumeTimes})
			if s.listener == nil {
				return consumer.ConsumeSuccess, nil
			}
			return s.listener(call, batch[0]), nil
		}))
	start(t, client)
	return m
}

// announce makes the broker aware of the instance's producer, which checks and replies need. A producer's
// own heartbeat can take 31 s. A consumer of the same instance sends one as it starts, and names them both.
func announce(t *testing.T, instance string) {
	t.Helper()
	join(t, subscription{topic: newTopic(t, 1), options: []consumer.Option{consumer.WithInstance(instance)}})
}

// read returns what a new group finds in the topic, once that is at least this many messages.
func read(t *testing.T, topic string, count int) []delivery {
	t.Helper()
	return join(t, subscription{topic: topic}).await(t, count)
}

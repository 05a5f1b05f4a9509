package clients

import (
	"context"
	"strings"
	"testing"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

// newShoutingService returns a topic whose requests are answered in capitals, and the fate of each answer.
func newShoutingService(t *testing.T) (string, *journal[error]) {
	t.Helper()
	topic, responder, outcomes := newTopic(t, 2), newProducer(t), &journal[error]{}
	answer := func(request *primitive.MessageExt) error {
		// The client reads the second argument as properties, though it is called the body.
		reply, err := consumer.CreateReplyMessage(request, nil)
		if err != nil {
			return err
		}
		reply.Body = []byte(strings.ToUpper(string(request.Body)))
		_, err = responder.SendSync(ctx, reply)
		return err
	}
	join(t, subscription{
		topic: topic,
		listener: func(_ context.Context, request *primitive.MessageExt) consumer.ConsumeResult {
			outcomes.add(answer(request))
			return consumer.ConsumeSuccess
		},
	})
	return topic, outcomes
}

func newRequester(t *testing.T) rocketmq.Producer {
	t.Helper()
	instance := unique("requester")
	requester := newProducer(t, producer.WithInstanceName(instance))
	announce(t, instance)
	return requester
}

func TestRequestReturnsItsReply(t *testing.T) {
	t.Parallel()
	topic, outcomes := newShoutingService(t)
	requester := newRequester(t)

	for _, word := range []string{"one", "two"} {
		reply, err := requester.Request(ctx, patience, message(topic, word))
		must(t, err)
		equal(t, "reply", string(reply.Body), strings.ToUpper(word))
	}

	equal(t, "errors of the responder", outcomes.await(t, 2), []error{nil, nil})
}

func TestAsyncRequestsGetTheirReplies(t *testing.T) {
	t.Parallel()
	topic, outcomes := newShoutingService(t)

	var replies journal[string]
	for _, word := range []string{"one", "two"} {
		word := word
		must(t, newRequester(t).RequestAsync(ctx, patience, func(_ context.Context, reply *primitive.Message, err error) {
			if err != nil {
				replies.add(err.Error())
			} else {
				replies.add(word + ": " + string(reply.Body))
			}
		}, message(topic, word)))
	}

	equal(t, "errors of the responder", outcomes.await(t, 2), []error{nil, nil})
	// The client calls back twice for each reply.
	eventually(t, func() error {
		return differs("replies", set(replies.all()), set([]string{"one: ONE", "two: TWO"}))
	})
}

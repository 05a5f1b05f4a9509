package clients

import (
	"errors"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/primitive"
)

// The admin ignores response codes, so these tests go by the effects.

func TestTopicIsCreatedListedAndDeleted(t *testing.T) {
	t.Parallel()
	tool := newAdmin(t)
	topic := newTopic(t, 3)
	listed := func() bool {
		list, err := tool.FetchAllTopicList(ctx)
		must(t, err)
		return set(list.TopicList)[topic]
	}
	ids := each(awaitRoute(t, topic), func(queue *primitive.MessageQueue) int { return queue.QueueId })
	equal(t, "queue ids", ids, []int{0, 1, 2})
	equal(t, "listed", listed(), true)

	// A registration that RocketMQ began before the deletion can bring the route back.
	eventually(t, func() error {
		must(t, tool.DeleteTopic(ctx, admin.WithTopicDelete(topic), admin.WithBrokerAddrDelete(brokerAddress)))
		if _, err := newAdmin(t).FetchPublishMessageQueues(ctx, topic); err == nil {
			return errors.New("the topic still has a route")
		}
		return differs("listed", listed(), false)
	})
}

func TestGroupIsListedOnceItHasAMember(t *testing.T) {
	t.Parallel()
	group := unique("group")
	join(t, subscription{topic: newTopic(t, 1), group: group})

	groups, err := newAdmin(t).GetAllSubscriptionGroup(ctx, brokerAddress, patience)

	must(t, err)
	equal(t, "name", groups.SubscriptionGroupTable[group].GroupName, group)
	equal(t, "may consume", groups.SubscriptionGroupTable[group].ConsumeEnable, true)
}

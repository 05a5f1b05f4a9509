// One gRPC producer and consumer of the soak. tests/soak/run starts it, and describes what it prints.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand"
	"os"
	"strconv"
	"sync"
	"time"

	rmq "github.com/apache/rocketmq-clients/golang/v5"
	"github.com/apache/rocketmq-clients/golang/v5/credentials"
)

const (
	senders   = 2
	receivers = 8
	pause     = 10 * time.Millisecond
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: soak ENDPOINT TOPIC NAME")
	}
	topic, name := os.Args[2], os.Args[3]
	config := func(group string) *rmq.Config {
		return &rmq.Config{Endpoint: os.Args[1], ConsumerGroup: group, Credentials: &credentials.SessionCredentials{}}
	}

	all := rmq.WithSimpleSubscriptionExpressions(map[string]*rmq.FilterExpression{topic: rmq.SUB_ALL})
	consumer, err := rmq.NewSimpleConsumer(config(name), all, rmq.WithSimpleAwaitDuration(5*time.Second))
	must(err)
	must(consumer.Start())
	for range receivers {
		go receive(consumer)
	}
	producer, err := rmq.NewProducer(config(""), rmq.WithTopics(topic))
	must(err)
	must(producer.Start())

	sending, stop := context.WithCancel(context.Background())
	for number := range senders {
		go send(sending, producer, topic, fmt.Sprintf("%s.%d", name, number))
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	must(err)
	stop()
	time.Sleep(time.Hour)
}

// receive goes on through errors. A message whose acknowledgement fails comes again when its lease ends.
// Each acknowledgement waits for a sync, so they are sent together. Otherwise a busy machine leaves the client behind.
func receive(consumer rmq.SimpleConsumer) {
	for {
		messages, err := consumer.Receive(context.Background(), 32, 20*time.Second)
		if err != nil {
			time.Sleep(10 * pause)
		}
		var acknowledged sync.WaitGroup
		for _, message := range messages {
			fmt.Printf("got %s %d %s\n", message.GetKeys()[0], time.Now().UnixMilli(), message.GetProperties()["due"])
			acknowledged.Add(1)
			go func() {
				defer acknowledged.Done()
				_ = consumer.Ack(context.Background(), message)
			}()
		}
		acknowledged.Wait()
	}
}

func send(sending context.Context, producer rmq.Producer, topic, name string) {
	for number := 0; sending.Err() == nil; number++ {
		id, due := fmt.Sprintf("%s.%d", name, number), int64(0)
		message := &rmq.Message{Topic: topic, Body: make([]byte, 1+rand.Intn(2000))}
		message.SetKeys(id)
		if number%10 == 0 {
			due = time.Now().UnixMilli() + rand.Int63n(30_000)
			message.SetDelayTimestamp(time.UnixMilli(due))
		}
		message.AddProperty("due", strconv.FormatInt(due, 10))
		if _, err := producer.Send(context.Background(), message); err == nil {
			fmt.Printf("sent %s\n", id)
		}
		time.Sleep(pause)
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

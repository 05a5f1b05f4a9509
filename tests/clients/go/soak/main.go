// One Go producer and consumer of the soak. tests/soak/run starts it, and describes what it prints.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand"
	"os"
	"path/filepath"
	"strconv"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

const (
	senders = 4
	pause   = 5 * time.Millisecond
)

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: soak NAMESRV TOPIC NAME LOG_DIR")
	}
	topic, name := os.Args[2], os.Args[3]
	resolver := primitive.NewPassthroughResolver([]string{os.Args[1]})
	must(rlog.SetOutputPath(filepath.Join(os.Args[4], "client.log")))

	reader, err := rocketmq.NewPushConsumer(consumer.WithNsResolver(resolver), consumer.WithGroupName(name),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))
	must(err)
	must(reader.Subscribe(topic, consumer.MessageSelector{}, receive))
	must(reader.Start())
	sender, err := rocketmq.NewProducer(producer.WithNsResolver(resolver), producer.WithGroupName(name+"-producers"))
	must(err)
	must(sender.Start())

	sending, stop := context.WithCancel(context.Background())
	for number := 0; number < senders; number++ {
		go send(sending, sender, topic, fmt.Sprintf("%s.%d", name, number))
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	must(err)
	stop()
	time.Sleep(time.Hour)
}

func receive(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
	for _, message := range batch {
		fmt.Printf("got %s %d %s\n", message.GetKeys(), time.Now().UnixMilli(), message.GetProperty("due"))
	}
	return consumer.ConsumeSuccess, nil
}

func send(sending context.Context, sender rocketmq.Producer, topic, name string) {
	for number := 0; sending.Err() == nil; number++ {
		id, due := fmt.Sprintf("%s.%d", name, number), "0"
		message := primitive.NewMessage(topic, make([]byte, 1+rand.Intn(2000))).WithKeys([]string{id})
		if number%10 == 0 {
			due = strconv.FormatInt(time.Now().UnixMilli()+rand.Int63n(30_000), 10)
			message.WithProperty("TIMER_DELIVER_MS", due)
		}
		message.WithProperty("due", due)
		if result, err := sender.SendSync(context.Background(), message); err == nil && result.Status == primitive.SendOK {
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

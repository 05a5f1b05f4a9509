// Black-box tests of a running broker through the stock RocketMQ Go client. ../run starts them.
package clients

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

var (
	namesrv = flag.String("namesrv", "", "the address of the name server")
	kerolox = flag.String("kerolox", "", "the binary, for the tests that start a broker of their own")
	output  = flag.String("output", "target", "the directory that receives the client's log")

	// Admin calls go to the broker itself.
	brokerAddress string
)

func TestMain(m *testing.M) {
	flag.Parse()
	if *namesrv == "" {
		log.Fatal("-namesrv is required")
	}
	err := rlog.SetOutputPath(filepath.Join(*output, "client.log"))
	if err != nil {
		log.Fatalf("cannot open the client's log: %v", err)
	}
	if brokerAddress, err = findBroker(); err != nil {
		log.Fatalf("cannot find the broker behind %s: %v", *namesrv, err)
	}
	os.Exit(m.Run())
}

// The client shows no routes, so this takes the address from the id of a stored message.
func findBroker() (string, error) {
	sender, err := rocketmq.NewProducer(producerOptions()...)
	if err != nil {
		return "", err
	}
	if err := sender.Start(); err != nil {
		return "", err
	}
	defer sender.Shutdown()

	result, err := sender.SendSync(context.Background(), message(unique("probe"), "where are you?"))
	if err != nil {
		return "", err
	}
	id, err := primitive.UnmarshalMsgID([]byte(result.OffsetMsgID))
	if err != nil {
		return "", fmt.Errorf("message id %q: %w", result.OffsetMsgID, err)
	}
	return net.JoinHostPort(id.Addr, strconv.Itoa(id.Port)), nil
}

// Every client needs this option: the default resolver asks a public web server for the address.
func resolver() primitive.NsResolver {
	return primitive.NewPassthroughResolver([]string{*namesrv})
}

// An instance name of its own gives a client its own connections, as if it were another process.
func producerOptions(more ...producer.Option) []producer.Option {
	return append([]producer.Option{
		producer.WithNsResolver(resolver()),
		producer.WithGroupName(unique("producers")),
		producer.WithInstanceName(unique("producer")),
		// A second attempt would hide a refusal.
		producer.WithRetry(0),
	}, more...)
}

package clients

import (
	"bufio"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

const accounts = `
[accounts.shop]
secret = "shop-secret"
topics.send = ["go-*"]
[accounts.worker]
secret = "worker-secret"
topics.consume = ["go-*"]
groups.consume = ["go-*"]
`

func TestAccountsHaveTheirOwnRights(t *testing.T) {
	t.Parallel()
	exerciseAccounts(t, startGuardedBroker(t, t.TempDir()), nil)
}

// The client sends a security token without signing it.
func account(name string) primitive.Credentials {
	return primitive.Credentials{AccessKey: name, SecretKey: name + "-secret", SecurityToken: "a token"}
}

// exerciseAccounts sends, consumes and retries a message, with further options for each kind of client.
func exerciseAccounts(t *testing.T, names primitive.NsResolver, sending []producer.Option, reading ...consumer.Option) {
	sender := func(name string) []producer.Option {
		return append([]producer.Option{producer.WithNsResolver(names), producer.WithCredentials(account(name))}, sending...)
	}
	topic := unique("topic")
	send(t, newProducer(t, sender("shop")...), with(message(topic, "retried"), "größe", `"大"`))
	_, err := newProducer(t, sender("worker")...).SendSync(ctx, message(topic, "denied"))
	if err == nil || !strings.Contains(err.Error(), "account worker lacks the right send") {
		t.Fatalf("a send without the right: %v", err)
	}

	reading = append(reading, consumer.WithNsResolver(names), consumer.WithCredentials(account("worker")))
	failOnce := func(call context.Context, m *primitive.MessageExt) consumer.ConsumeResult {
		if m.ReconsumeTimes > 0 {
			return consumer.ConsumeSuccess
		}
		concurrently, _ := primitive.GetConcurrentlyCtx(call)
		concurrently.DelayLevelWhenNextConsume = 1
		return consumer.ConsumeRetryLater
	}
	deliveries := join(t, subscription{topic: topic, options: reading, listener: failOnce}).await(t, 2)
	equal(t, "bodies", bodies(deliveries), []string{"retried", "retried"})
	equal(t, "the topic of the retry's record", deliveries[1].GetProperty("REAL_TOPIC")[:7], "%RETRY%")
}

// startGuardedBroker runs a broker with the accounts above, in the directory, until the end of the test.
func startGuardedBroker(t *testing.T, directory string, flags ...string) primitive.NsResolver {
	if *kerolox == "" {
		t.Skip("Kerolox only")
	}
	must(t, os.WriteFile(filepath.Join(directory, "acl.toml"), []byte(accounts), 0o600))
	line := "serve --listen 127.0.0.1:0 --namesrv-listen 127.0.0.1:0 --http-listen off --shards 1 " +
		"--segment-size 16MiB --acl-file acl.toml"
	broker := exec.Command(*kerolox, append(strings.Fields(line), flags...)...)
	log, err := os.Create(filepath.Join(*output, t.Name()+".log"))
	must(t, err)
	defer log.Close()
	broker.Dir, broker.Env, broker.Stderr = directory, []string{}, log
	stdout, err := broker.StdoutPipe()
	must(t, err)
	must(t, broker.Start())
	t.Cleanup(func() {
		must(t, broker.Process.Signal(os.Interrupt))
		must(t, broker.Wait())
	})
	ready, err := bufio.NewReader(stdout).ReadString('\n')
	must(t, err)
	_, address, _ := strings.Cut(ready, "namesrv=")
	return primitive.NewPassthroughResolver(strings.Fields(address)[:1])
}

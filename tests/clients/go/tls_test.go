//go:build tls

// No release of the client has TLS yet, so ../run builds this file against a later commit.

package clients

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

func TestAccountsOverTLS(t *testing.T) {
	line := "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test -out cert -keyout key"
	certify := exec.Command("openssl", strings.Fields(line)...)
	certify.Dir = t.TempDir()
	must(t, certify.Run())
	names := startGuardedBroker(t, certify.Dir, "--tls-cert", "cert", "--tls-key", "key")
	exerciseAccounts(t, names, []producer.Option{producer.WithTls(true)}, consumer.WithTls(true))
}

"""Checks that the alert rules, the dashboard and the manual agree with each other and with a running broker."""

import http.client
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RULES = "tools/prometheus/alerts.yml"
TESTS = "tests/monitoring/alerts_test.yml"
DASHBOARD = "tools/grafana.json"
GUIDE = "docs/guides/monitoring.md"
REFERENCE = "docs/reference/metrics.md"
START_SECONDS = 60
# What Grafana puts in place of its own variables. Ours are inside quotes, where any text parses.
DURATIONS = {"$__rate_interval": "1m", "$__range": "1h"}


def read(path: str) -> str:
    return (ROOT / path).read_text()


def refuse(what: str, found: set[str]) -> None:
    if found:
        sys.exit(f"FAILED: {what}: {', '.join(sorted(found))}")


def scrape_a_broker(scratch: Path) -> str:
    """The metrics of the primary of a cluster of one, with accounts and a tier. Such a node has every family."""
    (scratch / "tier").mkdir()
    (scratch / "acl.toml").touch(mode=0o600)
    (scratch / "acl.toml").write_text(f'[accounts.a]\nsecret = "{secrets.token_hex()}"\ncluster = ["monitor"]\n')
    (scratch / "peer.secret").touch(mode=0o600)
    (scratch / "peer.secret").write_text(secrets.token_hex())
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer = f"127.0.0.1:{free.getsockname()[1]}"
    command = [os.environ["KEROLOX_BIN"], "serve", "--data-dir=data", "--segment-size=16MiB", "--shards=1"]
    command += [f"--{name}=127.0.0.1:0" for name in ("listen", "namesrv-listen", "http-listen")]
    command += ["--grpc-listen=off", f"--peer-listen={peer}", f"--peers={peer}", "--min-in-sync=1"]
    command += ["--acl-file=acl.toml", "--peer-secret-file=peer.secret", f"--tier-url={(scratch / 'tier').as_uri()}"]
    with subprocess.Popen(command, cwd=scratch, env={"RUST_LOG": "error"}, stdout=subprocess.PIPE, text=True) as broker:
        try:
            ready = re.search(r"http=(\S+)", broker.stdout.readline() if broker.stdout else "")
            assert ready, "the broker did not start"
            deadline = time.monotonic() + START_SECONDS
            while time.monotonic() < deadline:
                connection = http.client.HTTPConnection(ready[1], timeout=START_SECONDS)
                connection.request("GET", "/metrics")
                metrics = connection.getresponse().read().decode()
                connection.close()
                if "kerolox_messages_stored_total" in metrics:
                    return metrics
                time.sleep(0.2)
            sys.exit("FAILED: the broker did not become the primary")
        finally:
            broker.kill()


def check_metric_names(metrics: str) -> None:
    families = re.findall(r"^# TYPE (\w+) (\w+)$", metrics, re.MULTILINE)
    types = {name + ("_total" if kind == "counter" else ""): kind for name, kind in families}
    series = {name for name, kind in types.items() if kind != "histogram"}
    series |= {name + end for name in types.keys() - series for end in ("_bucket", "_sum", "_count")}
    for path in (RULES, TESTS, DASHBOARD, GUIDE):
        refuse(f"{path} names metrics that the broker lacks", set(re.findall(r"\bkerolox_\w+", read(path))) - series)

    exported = {f"{name} ({kind})" for name, kind in types.items()}
    rows = re.findall(r"^\| `(kerolox_\w+)` \| (\w+) \|", read(REFERENCE), re.MULTILINE)
    listed = {f"{name} ({kind})" for name, kind in rows}
    refuse(f"{REFERENCE} has no row for", exported - listed)
    refuse(f"{REFERENCE} lists metrics that the broker lacks", listed - exported)
    print(f"ok: the manual lists all {len(exported)} metrics, and the rules and the dashboard name no others")


def check_alert_names() -> None:
    alerts = set(re.findall(r"- alert: (\w+)", read(RULES)))
    tested = set(re.findall(r'alertname(?:="|: )(\w+)', read(TESTS)))
    listed = set(re.findall(r"^\| `(Kerolox\w+)` \|", read(GUIDE), re.MULTILINE))
    refuse("no test makes these alerts fire", alerts - tested)
    refuse(f"these alerts are only in the rules or only in {GUIDE}", alerts ^ listed)
    print(f"ok: each of the {len(alerts)} alerts has a test and a row in the manual")


def check_dashboard(scratch: Path) -> None:
    """Has promtool parse the queries, as the expressions of rules that are named after their panels."""
    top = json.loads(read(DASHBOARD))["panels"]
    panels = [panel for outer in top for panel in [outer, *outer.get("panels", [])] if panel["type"] != "row"]
    refuse("these panels have no description", {panel["title"] for panel in panels if not panel.get("description")})
    rules = []
    for panel in panels:
        for target in panel["targets"]:
            query = target["expr"]
            for variable, duration in DURATIONS.items():
                query = query.replace(variable, duration)
            rules.append({"record": f"panel_{panel['id']}_{target['refId']}", "expr": query})
    (scratch / "dashboard.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}, indent=1))
    if subprocess.run(["promtool", "check", "rules", "dashboard.yml"], cwd=scratch, stdout=subprocess.PIPE).returncode:
        sys.exit(f"FAILED: a query in {DASHBOARD} does not parse")
    print(f"ok: the {len(rules)} queries of the dashboard's {len(panels)} panels parse")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        check_dashboard(Path(scratch))
        check_metric_names(scrape_a_broker(Path(scratch)))
    check_alert_names()


main()

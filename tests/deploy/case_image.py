"""Runs the image with the guide's own command, and with podman in place of docker."""

import json
import re
import shlex
from pathlib import Path

from clients import TOPIC, StockClients, use_grpc
from commands import ROOT, attempt, run, say, wait_for
from podman import inspect, is_healthy, logs, podman_with_image

NAME = "kerolox"


def documented_command() -> list[str]:
    guide = (ROOT / "docs/guides/deploying.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^docker run .*", guide, re.MULTILINE)
    return shlex.split(command)


def start(command: list[str]) -> None:
    run(*command)
    wait_for("the broker to start", lambda: "kerolox ready" in logs(NAME) or inspect(NAME, ".State.Running") != "true")
    assert is_healthy(NAME), logs(NAME)


def stop() -> None:
    # The time limit is for a busy machine. A broker that ignored the signal would be killed, and exit with 137.
    run("docker", "stop", "--time=60", NAME)
    Path("kerolox.log").write_text(logs(NAME))
    assert inspect(NAME, ".State.ExitCode") == "0", logs(NAME)
    run("docker", "rm", NAME)


def uses_io_uring() -> bool:
    descriptors = Path(f"/proc/{inspect(NAME, '.State.Pid')}/fd").iterdir()
    return any("io_uring" in descriptor.resolve().name for descriptor in descriptors)


def check_that_it_is_closed_by_default() -> None:
    refused = attempt("docker", "run", "--rm", NAME)
    assert refused.returncode == 1 and "KEROLOX_ALLOW_ANONYMOUS" in refused.stderr, refused
    unhealthy = attempt("docker", "run", "--rm", NAME, "health")
    assert unhealthy.returncode == 1 and "no broker answers" in unhealthy.stderr, unhealthy
    say("without accounts, it starts only when it is told to")


def check_that_it_has_no_privileges() -> None:
    lines = Path(f"/proc/{inspect(NAME, '.State.Pid')}/status").read_text().splitlines()
    status = {name: value.split() for name, value in (line.split(":", 1) for line in lines)}
    assert set(status["Uid"] + status["Gid"]) == {"10911"}, status
    assert int(status["CapEff"][0], 16) == 0, status
    assert status["Seccomp"] == ["2"], "no seccomp filter applies"
    assert inspect(NAME, ".HostConfig.SecurityOpt") == "[]"
    assert int(inspect(NAME, ".HostConfig.Memory")) > 0 and int(inspect(NAME, ".HostConfig.CpuQuota")) > 0
    ports = json.loads(inspect(NAME, "json .HostConfig.PortBindings"))
    assert {host["HostIp"] for hosts in ports.values() for host in hosts or []} == {"127.0.0.1"}, ports
    assert not uses_io_uring()


def serve_stock_clients() -> set[int]:
    clients = StockClients("127.0.0.1:9876")
    clients.await_progress()
    clients.finish()
    clients.assert_no_send_failed()
    use_grpc("127.0.0.1:8081", "127.0.0.1:9876")
    return clients.stored


def main() -> None:
    check_that_it_is_closed_by_default()

    start(documented_command())
    check_that_it_has_no_privileges()
    run("docker", "exec", NAME, "kerolox", "doctor")
    stored = serve_stock_clients()
    stop()
    say("the guide's command serves stock clients without privileges, and stops cleanly")

    docker, verb, *options = documented_command()
    profile = ROOT / "tools/docker/seccomp.json"
    start([docker, verb, f"--security-opt=seccomp={profile}", "--add-host=broker.test:127.0.0.1", *options])
    assert uses_io_uring(), logs(NAME)
    kept = run("docker", "exec", NAME, "kerolox", "consume", TOPIC, "--to-end", "--namesrv=broker.test:9876")
    assert set(map(int, kept.split())) == stored
    run("docker", "exec", NAME, "kerolox", "topic", "delete", TOPIC)
    serve_stock_clients()
    stop()
    say("with seccomp.json it uses io_uring, and the volume has kept the messages")


with podman_with_image(NAME):
    main()

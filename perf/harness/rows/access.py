"""What access control and TLS cost: one broker with them, against one without."""

import secrets
from dataclasses import replace
from pathlib import Path

from .. import brokers, disk
from ..brokers import Broker
from ..process import output
from ..results import KEROLOX, Row
from ..rig import Rig
from .sends import compare

OPEN = "Kerolox, open"


def accounts(rig: Rig, row: Row, tls: bool) -> None:
    with rig.data() as data:
        secret, acl = new_secret(data), data / "acl.toml"
        acl.write_text(f'[accounts.bench]\nsecret = "{secret.read_text()}"\ntopics.admin = ["*"]\n')
        flags = [f"--acl-file={acl}", *(certify(data) if tls else [])]
        credentials = ["--access-key=bench", f"--secret-file={secret}", *([f"--ca-file={data}/cert"] if tls else [])]
        with (
            brokers.kerolox(rig.program, data / "guarded", [*rig.bounded_flags(), *flags]) as guarded,
            brokers.kerolox(rig.program, data / "open", rig.bounded_flags(), node=1) as other,
        ):
            hold_against(rig, row, replace(guarded, credentials=tuple(credentials)), other)


def encrypted_links(rig: Rig, row: Row) -> None:
    with rig.data() as data:
        flags = [*certify(data), "--tls=off", "--peer-tls", f"--peer-secret-file={new_secret(data)}"]
        with (
            brokers.kerolox_cluster(rig.program, data / "guarded", [*rig.bounded_flags(), *flags]) as guarded,
            brokers.kerolox_cluster(rig.program, data / "open", rig.bounded_flags(), first_node=3) as other,
        ):
            hold_against(rig, row, guarded, other)


def hold_against(rig: Rig, row: Row, guarded: Broker, other: Broker) -> None:
    loads = {KEROLOX: rig.load(guarded, "in-flight-1024"), OPEN: rig.load(other, "in-flight-1024")}
    compare(rig, row, loads, disk.SYNCED_1M)


def new_secret(folder: Path) -> Path:
    path = folder / "secret"
    path.touch(0o600)
    path.write_text(secrets.token_hex(24))
    return path


def certify(folder: Path) -> list[str]:
    """Gives the flags for a new self-signed certificate."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=kerolox"
    request += " -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    output([*request.split(), "-out", folder / "cert", "-keyout", folder / "key"])
    return [f"--tls-cert={folder}/cert", f"--tls-key={folder}/key"]

//! Data directories that releases wrote, in `tests/formats/`, one folder for each format version. They never change,
//! and neither does what these tests expect of them.

mod peers;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use kerolox::internals::log::{FORMAT_VERSION, Frame, Geometry, Header, Position, record};
use kerolox::internals::runtime::BLOCK_BYTES;
use kerolox::internals::wire::request::{self, MIN_OFFSET, QUERY_OFFSET};
use serde_json::Value;
use tempfile::TempDir;

use crate::binary::access::site::{ACCOUNTS, Client, Site};
use crate::support::link::{Link, Request, bodies, decoded, messages};
use crate::support::migration::old_body;
use crate::support::process::{Broker, Socket, eventually, failure, kerolox, serve};

type Files = BTreeMap<String, Vec<u8>>;

const KEEP: [&str; 2] = ["--retention", "100years"];
/// The Raft file names its voter, so the member can run only here.
const MEMBER: [&str; 6] =
    ["--peers", "127.0.77.1:20912", "--peer-listen", "127.0.77.1:20912", "--min-in-sync", "1"];
/// What precedes the payload of a small file.
const WRAPPING_BYTES: usize = 16;

fn folder(version: u16, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{version}/{name}"))
}

fn read(directory: &Path) -> Files {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())).collect()
}

fn copy(files: &Files) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
    directory
}

fn command(directory: &Path, args: &[&str]) -> std::process::Command {
    let mut command = serve(kerolox(), directory, &[&KEEP, args].concat());
    command.env_remove("KEROLOX_SEGMENT_SIZE");
    command
}

fn number(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(*bytes[at..].first_chunk().unwrap())
}

fn payload(file: &[u8]) -> &[u8] {
    &file[WRAPPING_BYTES..][..number(file, 8) as u32 as usize]
}

fn geometry(files: &Files) -> Geometry {
    let identity = payload(&files["identity"]);
    Geometry { log_id: number(identity, 0), segment_bytes: number(identity, 8) as usize }
}

fn frames(files: &Files) -> Vec<Frame> {
    let (geometry, mut frames) = (geometry(files), Vec::new());
    for (start, bytes) in files.iter().filter_map(|(name, bytes)| Some((name.strip_suffix(".log")?, bytes))) {
        for at in (0..bytes.len()).step_by(BLOCK_BYTES) {
            let header = Header::decode(&bytes[at..], &geometry, Position(start.parse().unwrap()) + at);
            frames.extend(header.map(|header| Frame { header, bytes: bytes[at..].to_vec().into() }));
        }
    }
    frames
}

#[test]
fn the_directories_of_this_version_hold_every_kind_of_record_and_file() {
    let [standalone, member] = ["standalone", "member"].map(|name| read(&folder(FORMAT_VERSION, name)));
    let [repaired, level_2, tiered] =
        ["repaired", "level-2", "tiered"].map(|name| read(&folder(FORMAT_VERSION, name)));
    let mut kinds = BTreeSet::new();
    for frame in [&standalone, &repaired, &level_2, &tiered].into_iter().flat_map(frames) {
        kinds.extend(frame.records().map(|it| it.kind));
    }
    for (_, file) in
        standalone.iter().chain(&repaired).chain(&tiered).filter(|(name, _)| name.ends_with(".checkpoint"))
    {
        kinds.extend(record::iter(&payload(file)[24..], Position(0)).map(|it| it.kind));
    }
    // The first column of the table of kinds.
    let rows = include_str!("../../../docs/internals/format.md")
        .split("| Kind |")
        .nth(1)
        .unwrap()
        .split("\n\n")
        .next()
        .unwrap();
    let cells = rows.lines().skip(2).flat_map(|row| row.split('|').nth(1).unwrap().split(','));
    let cells = cells.filter(|cell| !cell.contains("level"));
    assert_eq!(kinds, cells.map(|kind| kind.trim().parse().unwrap()).collect());
    let names: BTreeSet<_> = standalone
        .keys()
        .chain(member.keys())
        .chain(repaired.keys())
        .filter_map(|it| it.rsplit('.').next())
        .collect();
    assert_eq!(
        names,
        ["checkpoint", "cut", "damaged", "identity", "index", "intent", "lock", "log", "mark", "raft"].into()
    );
}

#[test]
fn level_2_reads_back_whole() {
    let directory = copy(&read(&folder(1, "level-2")));
    let broker = Broker::spawn(command(directory.path(), &["--young-queue-age", "0s"]));
    let mut link = broker.connect();
    let pull = Request::pull("t", 0, 3);
    assert_eq!(link.call(&pull).header.code, 21, "the reset of group g is still open");
    let query = Request::on_queue(QUERY_OFFSET, "t", 0).with("consumerGroup", "late");
    link.refused(&query, 22, "no offset");
    assert_eq!(link.offset(request::MAX_OFFSET, "t", 0), 2, "the origin of group late");
    link.refused(&Request::send("t", 0, "m").with("ns", "beta"), 16, "alpha");

    let mixed = Request::pull("t", 0, 0).with("consumerGroup", "mixed").with("subscription", "a");
    assert_eq!(bodies(messages(&link.ok(&mixed))), ["a"]);
    assert_eq!(bodies(link.drain("%RETRY%mixed", 0, 0)), ["b"]);
    assert!(String::from_utf8(link.ok(&Request::assignment("c", "AVG")).body).unwrap().contains("POP"));
    let status: Value =
        link.ok(&Request::new(request::GROUP_STATUS).with("consumerGroup", "leasing")).json().unwrap();
    assert_eq!(status["queues"][0]["leases"], 3);
    let group: Value = link.ok(&Request::new(request::GROUP_CONFIG).with("group", "patient")).json().unwrap();
    assert_eq!(group["groupRetryPolicy"]["exponentialRetryPolicy"]["initial"], 7);
    let value = Request::new(request::GET_VALUE).with("namespace", "n").with("key", "k");
    let answer = Socket::to(&broker.name_server).ok(&value);
    assert_eq!(answer.header.fields.field("value").value, Some("v"));
}

#[test]
fn level_2_keeps_its_accounts_its_settings_and_its_migration() {
    let (directory, site) = (copy(&read(&folder(1, "level-2"))), Site::new());
    let broker = Broker::spawn(command(directory.path(), &["--acl-file", &site.put("acl.toml", ACCOUNTS)]));
    let mut root = Client::of(&broker.address, "root");
    assert_eq!(root.drain("t", 2, 0), [(70, old_body(70)), (71, old_body(71))]);
    assert_eq!(crate::support::link::number(&root.ok(&Request::copied(2)), "offset"), 72);
    let report: Value = root.ok(&Request::new(request::BROKER_REPORT)).json().unwrap();
    assert_eq!(
        (&report["migration"]["phase"], &report["retention_bytes"]),
        (&"serving".into(), &1_000_000_000.into())
    );
    Client::of(&broker.address, "till").refused(&Request::topic("second", 1), 14, "topics = 1");
}

#[test]
fn a_tier_reads_back_whole_with_its_directory_and_without() {
    for is_restored in [false, true] {
        let (objects, mut directory) = (tempfile::tempdir().unwrap(), copy(&read(&folder(1, "tiered"))));
        let mut copying = std::process::Command::new("cp");
        assert!(copying.arg("-rT").arg(folder(1, "tier")).arg(objects.path()).status().unwrap().success());
        let url = format!("file://{}", objects.path().display());
        if is_restored {
            directory = tempfile::tempdir().unwrap();
            let mut restore = kerolox();
            restore.args(["log", "restore", "--from", &url, "--data-dir"]).arg(directory.path());
            assert!(restore.output().unwrap().status.success());
        }
        let broker = Broker::spawn(command(directory.path(), &["--tier-url", &url]));
        let mut link = broker.connect();
        eventually("the timer has fired", || link.drain("audit", 0, 0).len() == 2);
        assert_eq!(bodies(link.drain("audit", 0, 0)), ["old", "a timer"]);
        assert_eq!(decoded(&link.ok(&Request::find("audit", "entry-1")))[0].body, b"old");
        assert!(link.drain("bulk", 0, 0).into_iter().eq((0..12).map(|offset| (offset, write::bulk(offset)))));
        let status: Value =
            link.ok(&Request::new(request::TOPIC_STATUS).with("topic", "audit")).json().unwrap();
        assert_eq!(status["retention"]["ms"], 876_000 * 3_600_000_u64);
    }
}

#[test]
fn version_1_of_a_standalone_broker_reads_back_whole() {
    let directory = copy(&read(&folder(1, "standalone")));
    let verified = kerolox().args(["log", "verify", "--data-dir"]).arg(directory.path()).output().unwrap();
    assert!(verified.status.success(), "{verified:?}");
    let broker = Broker::spawn(command(directory.path(), &[]));
    let mut link = broker.connect();

    let answer = link.ok(&Request::pull("orders", 0, 0));
    let first = decoded(&answer)[0];
    assert_eq!((first.body, first.text(b"TAGS"), first.text(b"colour")), (&b"first"[..], "new", "grün"));
    assert_eq!(bodies(link.drain("orders", 0, 0)), ["first", "one of a batch", "two of a batch", "last"]);
    assert_eq!(decoded(&link.ok(&Request::find("orders", "order-1")))[0].body, b"first");
    assert_eq!(link.offset(QUERY_OFFSET, "orders", 0), 2);
    let settings: Value =
        link.ok(&Request::new(request::TOPIC_CONFIG).with("topic", "orders")).json().unwrap();
    assert_eq!((&settings["readQueueNums"], &settings["order"]), (&2.into(), &true.into()));
    let rules: Value = link.ok(&Request::new(request::GROUP_CONFIG).with("group", "g")).json().unwrap();
    assert_eq!(rules["retryMaxTimes"], 3);
    let lock: Value =
        link.ok(&Request::lock(request::LOCK_QUEUES, "other", "g", "orders", 0)).json().unwrap();
    assert_eq!(lock["lockOKMQSet"], Value::Array(Vec::new()), "it is still held");

    eventually("the timer has fired", || link.drain("later", 0, 0).len() == 3);
    assert_eq!(bodies(link.drain("later", 0, 0)), ["released", "committed", "pending timer"]);
    let half = frames(&read(directory.path())).iter().find_map(|frame| {
        frame
            .records()
            .filter_map(|it| it.message())
            .find(|it| it.body == b"pending half")
            .map(|it| it.place())
    });
    link.ok(&Request::verdict(half.unwrap().physical_offset, 8));
    assert_eq!(bodies(link.drain("later", 0, 3)), ["pending half"]);

    assert_eq!(bodies(link.drain("ordered", 0, 0)), ["slot 1 of one"]);
    assert!(link.drain("ordered", 1, 0).is_empty(), "the group has not passed the cut");
    link.ok(&Request::commit("ordered", 0, 1));
    assert_eq!(bodies(link.drain("ordered", 1, 0)), ["slot 1 of two"]);
    assert_eq!(bodies(link.drain("shrunk", 1, 0)), ["on a closed queue"]);
    link.refused(&Request::pull("deleted", 0, 0), 17, "does not exist");
    let floor = link.offset(MIN_OFFSET, "bulk", 0);
    assert!(
        floor > 0 && link.drain("bulk", 0, floor).iter().all(|(offset, body)| *body == write::bulk(*offset))
    );
}

#[test]
fn version_1_of_a_repaired_log_reads_back_all_that_was_kept() {
    let directory = copy(&read(&folder(1, "repaired")));
    let broker = Broker::spawn(command(directory.path(), &[]));
    let pulled = broker.stdout(&["consume", "t", "--to-end"]);
    assert_eq!(pulled.lines().collect::<Vec<_>>(), ["before", "after"]);
}

#[test]
fn version_1_of_a_cluster_member_reads_back_whole() {
    let directory = copy(&read(&folder(1, "member")));
    let broker = Broker::spawn(command(directory.path(), &MEMBER));
    eventually("it leads", || broker.run(&["topic", "describe", "t"], b"").status.success());
    assert_eq!(bodies(broker.connect().drain("t", 0, 0)), ["in a cluster"]);
}

#[test]
fn a_directory_with_any_file_of_a_newer_format_is_refused_untouched() {
    let [standalone, member] = ["standalone", "member"].map(|name| read(&folder(FORMAT_VERSION, name)));
    let checkpoint = standalone.keys().rfind(|name| name.ends_with(".checkpoint")).unwrap();
    let small =
        [(&standalone, "identity"), (&standalone, "mark"), (&standalone, checkpoint), (&member, "raft")];
    let mut cases = Vec::from(small.map(|(files, name)| {
        let mut files = files.clone();
        let file = files.get_mut(name).unwrap();
        let (end, step) =
            (WRAPPING_BYTES + payload(file).len(), if name == "mark" { BLOCK_BYTES } else { file.len() });
        for slot in file.chunks_mut(step) {
            slot[9] += 1;
            let checksum = crc32fast::hash(&slot[4..end]);
            slot[..4].copy_from_slice(&checksum.to_be_bytes());
        }
        (name.to_owned(), files)
    }));
    let (geometry, position) = (geometry(&standalone), frames(&standalone).last().unwrap().position());
    let (segment, mut files) = (geometry.segment(position), standalone.clone());
    let name = kerolox::internals::log::files::segment(segment);
    let header = &mut files.get_mut(&name).unwrap()[segment.offset_of(position) as usize..][..48];
    header[9] += 1;
    let checksum =
        crc32fast::hash(&[&geometry.log_id.to_be_bytes(), &position.0.to_be_bytes(), &header[8..]].concat());
    header[4..8].copy_from_slice(&checksum.to_be_bytes());
    cases.push((name, files));

    for (name, files) in cases {
        let directory = copy(&files);
        let elsewhere = MEMBER.map(|arg| arg.replace(":20912", ":20913"));
        let args: Vec<_> = elsewhere.iter().map(String::as_str).filter(|_| name == "raft").collect();
        let said = failure(command(directory.path(), &args).output().unwrap());
        assert!(said.contains(&format!("{name} was written by a newer release")), "{said}");
        assert!(read(directory.path()) == files, "{name}");
    }
}

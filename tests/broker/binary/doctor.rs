//! `kerolox doctor` and `kerolox completions`.

use std::process::Command;

use serde_json::Value;

use crate::support::process::kerolox;

fn check(stdout: &[u8], name: &str) -> Value {
    let report: Value = serde_json::from_slice(stdout).unwrap();
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap().clone()
}

#[test]
fn a_machine_that_runs_brokers_passes_and_is_left_as_it_was() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = kerolox();
    command.args(["doctor", "--json", "--data-dir"]).arg(directory.path().join("new"));
    let output = command
        .env("KEROLOX_SEGMENT_SIZE", "16MiB")
        .env("KEROLOX_RETENTION_SIZE", "1000PB")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    for name in ["io_uring", "memlock", "direct_io", "sync_latency"] {
        assert_ne!(check(&output.stdout, name)["status"], "failed");
    }
    assert!(check(&output.stdout, "free_space")["remedy"].as_str().unwrap().contains("--retention-size"));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn each_failed_check_has_its_remedy() {
    let (file, mut shell) = (tempfile::NamedTempFile::new().unwrap(), Command::new("sh"));
    shell.env_clear().args(["-c", r#"ulimit -l 64 && exec "$0" "$@""#]).arg(kerolox().get_program());
    let output = shell.args(["doctor", "--json", "--data-dir"]).arg(file.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    for (name, remedy) in [("memlock", "ulimit -l"), ("data_dir", "--data-dir")] {
        let check = check(&output.stdout, name);
        assert!(check["status"] == "failed" && check["remedy"].as_str().unwrap().contains(remedy), "{check}");
    }
}

#[test]
fn bash_completes_a_command() {
    let script = r#"eval "$("$0" completions bash)"; COMP_WORDS=(kerolox dlq res) COMP_CWORD=2
        _kerolox kerolox res dlq; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash").args(["-c", script]).arg(kerolox().get_program()).output().unwrap();
    assert_eq!(output.stdout, b"resend\n");
}

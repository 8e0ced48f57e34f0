//! `--netdev` on an interface whose card takes UDP port 4791, in namespaces with a made-up sysfs.
#![forbid(unsafe_code)]

use std::process::Command;

use serde_json::Value;

/// Gives `lo` a card.
const SETUP: &str = "
    ip link set lo up
    mount -t tmpfs none /sys/class
    port=/sys/class/infiniband/mlx5_0/ports/1
    mkdir -p $port/gids $port/gid_attrs/types
    echo 0000:0000:0000:0000:0000:ffff:7f00:0001 > $port/gids/3
    echo RoCE v2 > $port/gid_attrs/types/3";

fn unshare(script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["-rmn", "sh", "-ec", script, env!("CARGO_BIN_EXE_anyverbs")]);
    command
}

/// The check of the interface, if there is one, and how often stderr names the card.
fn doctor(flags: &str) -> (Option<Value>, usize) {
    let mut command = unshare(&format!("{SETUP}\nexec \"$0\" doctor --json {flags}"));
    for name in ["ANYVERBS_LIBIBVERBS", "ANYVERBS_LIBAMDHIP64", "ANYVERBS_LIBCUDA"] {
        command.env(name, "/nonexistent/library.so");
    }
    let output = command.output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let check = report["checks"].as_array().unwrap().iter().find(|it| it["name"] == "netdev");
    (check.cloned(), String::from_utf8_lossy(&output.stderr).matches("mlx5_0 takes").count())
}

#[test]
fn card_that_takes_the_udp_port_is_a_warning_and_one_line_on_opening() {
    if !unshare(SETUP).output().is_ok_and(|it| it.status.success()) {
        return println!("skipped: needs `ip`, and to mount in a user namespace");
    }
    let (check, lines) = doctor("--netdev lo");
    let check = check.unwrap();
    assert_eq!((check["status"].as_str(), lines), (Some("warning"), 1));
    assert!(check["finding"].to_string().contains("UDP port 4791 on lo"), "{check}");
    let fix = check["fix"].to_string();
    assert!(fix.contains("ANYVERBS_UDP_PORT") && fix.contains("enable_roce"), "{fix}");
    assert_eq!(doctor("--netdev lo --thorough").0, Some(check));
    assert_eq!(doctor("--netdev lo --udp-port 4792"), (None, 0));
    assert_eq!(doctor(""), (None, 0));
}

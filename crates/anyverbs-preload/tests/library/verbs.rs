//! Where calls go, and what is said when they fail.

use crate::rig::{Rig, output};

fn rig_with(program: &str) -> Rig {
    let rig = Rig::new();
    rig.compile(program, &["libibverbs.so.1"]);
    rig
}

#[test]
fn soft0_is_the_only_device_without_rdma_core() {
    assert_eq!(output(&mut rig_with("devices").command("./devices", None)).0, "soft0\n");
}

#[test]
fn a_card_is_listed_first_and_gets_only_the_calls_on_its_own_objects() {
    let rig = rig_with("devices");
    rig.compile("card", &["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1"]);
    let (stdout, stderr) = output(&mut rig.command("./devices", Some("card")));
    let calls =
        ["alloc pd", "free buf", "dealloc pd", "ack event"].map(|it| format!("card: {it}\n"));
    assert_eq!(stdout, format!("card0\n{}soft0\ncard: free list\n", calls.concat()));
    assert_eq!(
        stderr,
        "anyverbs: cannot import a protection domain: soft0 does not support sharing of objects \
         between processes\n"
    );
}

#[test]
fn hidden_cards_are_not_listed() {
    let rig = rig_with("devices");
    rig.compile("card", &["-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1"]);
    let mut devices = rig.command("./devices", Some("card"));
    assert_eq!(output(devices.env("ANYVERBS_HIDE_CARDS", " Yes ")).0, "soft0\n");
}

#[test]
fn each_failure_gets_one_line_and_repeats_are_folded() {
    let (_, stderr) = output(&mut rig_with("fails").command("./fails", None));
    let lines: Vec<_> = stderr.lines().collect();
    assert_eq!(lines.len(), 6, "{stderr}");
    assert!(lines.iter().all(|line| line.starts_with("anyverbs: cannot ")), "{stderr}");
    assert!(lines[0].ends_with("context is null") && lines[1].contains("import"), "{stderr}");
    assert!(lines[2].contains("1073741824") && lines[5].ends_with("not shown)"), "{stderr}");
}

#[test]
fn quiet_leaves_stderr_alone() {
    let rig = rig_with("fails");
    for (value, lines) in [("1", 0), ("On", 0), ("0", 6), ("", 6)] {
        let (_, stderr) = output(rig.command("./fails", None).env("ANYVERBS_QUIET", value));
        assert_eq!(stderr.lines().count(), lines, "{value:?}");
    }
}

#[test]
fn errno_survives_a_closed_stderr() {
    assert_eq!(output(rig_with("fails").command("./fails", None).arg("closed")).1, "");
}

#[test]
fn a_wait_for_an_event_can_be_cancelled_interrupted_or_skipped_without_a_word() {
    let printed = output(&mut rig_with("waits").command("./waits", None));
    assert_eq!(printed, ("done\n".into(), String::new()));
}

#[test]
fn a_card_keeps_its_connection_manager_unless_an_interface_is_named() {
    let rig = Rig::new();
    std::fs::create_dir(rig.path("real")).unwrap();
    rig.compile("card", &["-shared", "-fPIC", "-o", "real/libibverbs.so.1"]);
    rig.compile("manager", &["libibverbs.so.1"]);
    let ask = |real, netdev| {
        let (stdout, stderr) =
            output(rig.command("./manager", real).env("ANYVERBS_NETDEV", netdev));
        (stdout.lines().last().unwrap().to_owned(), stderr.contains("only soft0"))
    };
    let (card, soft) = (Some("real/libibverbs.so.1"), "RDMA_CM_EVENT_ADDR_RESOLVED -1");
    assert_eq!(ask(card, ""), (soft.into(), true));
    let flags = ["-DLIBRARY", "-shared", "-fPIC", "-Wl,-soname,librdmacm.so.1"];
    rig.compile("manager", &[&flags[..], &["-o", "real/librdmacm.so.1"]].concat());
    assert_eq!(ask(card, ""), ("card 7".into(), false));
    assert_eq!(ask(card, "lo"), (soft.into(), false));
    assert_eq!(ask(None, ""), (soft.into(), false));
}

//! soft0 against the kernel's Soft-RoCE, across a tap.

use std::cell::OnceCell;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};
use anyverbs_support::program;

use super::exchanges::{Device, End, Ends, RPING};
use super::stage::{LIMIT, Stage, Way};
use super::tally::Tally;
use super::vm;
use crate::net::{Family, GUEST_END, HOST_END, Host, Lack, Machine, Tap};

type Exchange = fn(&Ends) -> Result<()>;

const OVER_IPV4: [(&str, Exchange); 10] = [
    ("ib_send_bw", |ends| ends.bandwidth("send", false)),
    ("ib_write_bw", |ends| ends.bandwidth("write", false)),
    ("ib_read_bw", |ends| ends.bandwidth("read", false)),
    ("ib_atomic_bw", |ends| ends.bandwidth("atomic", false)),
    // These give up after half a second, so they run once QEMU has translated the driver.
    ("ibv_rc_pingpong", |ends| ends.pingpong("rc")),
    ("ibv_uc_pingpong", |ends| ends.pingpong("uc")),
    ("ibv_ud_pingpong", |ends| ends.pingpong("ud")),
    ("ib_write_bw -R", |ends| ends.bandwidth("write", true)),
    (RPING.name, |ends| ends.converse(&RPING)),
    ("the example connect", |ends| ends.connect()),
];

const OVER_IPV6: [(&str, Exchange); 1] = [("rping -V over IPv6", |ends| ends.converse(&RPING))];

pub(super) fn check(stage: &Stage, tally: &mut Tally) {
    // The first check that runs boots the VM for all.
    let booted = OnceCell::new();
    let tap = || {
        let tap = booted.get_or_init(|| Tap::boot(&vm::copy_task()?, stage.folder()));
        tap.as_ref().map_err(|error| match error.downcast_ref::<Lack>() {
            Some(lack) => lack.clone().into(),
            None => anyhow!("{error:#}"),
        })
    };
    // First, since rejections are lost later on.
    tally.check("a listener on 127.0.0.1 on Soft-RoCE", || {
        ends(stage, tap()?, Family::V4, GUEST_END)?.connect_on_loopback()
    });
    tally.check("sysfs beside Soft-RoCE's", || compare_sysfs(stage, tap()?));
    for (family, exchanges) in [(Family::V4, &OVER_IPV4[..]), (Family::V6, &OVER_IPV6)] {
        for (name, exchange) in exchanges {
            for (role, server) in [("client", GUEST_END), ("server", HOST_END)] {
                tally.check(&format!("{name} against the kernel, as {role}"), || {
                    if name.ends_with("-R") {
                        lose_rejections(&tap()?.host)?;
                    }
                    exchange(&ends(stage, tap()?, family, server)?)
                });
            }
        }
    }
}

/// `soft0` must have each of Soft-RoCE's files, and the same text where the two devices are alike.
fn compare_sysfs(stage: &Stage, tap: &Tap) -> Result<()> {
    const LACKED: [&str; 2] = ["/power/", "/cm_"];
    const ALIKE: [&str; 10] = [
        "node_type",
        "state",
        "phys_state",
        "link_layer",
        "lid",
        "sm_lid",
        "sm_sl",
        "lid_mask_count",
        "pkeys/0",
        "types/0",
    ];
    // Of the kernel's thousand GIDs, the first will do.
    let script = "cd /sys/class; for file in $(find infiniband*/*0/ -type f ! -name '[1-9]*'); do \
                  echo \"${file#*0/}=$(head -n 1 $file 2>&1)\"; done";
    let read = |machine: &dyn Machine, mut shell: Command| {
        let listing = program::run(&machine.enter(shell.args(["-c", script])), LIMIT)?;
        listing
            .check(|output| Ok(output.lines().map(|line| format!("/{line}")).collect::<Vec<_>>()))
    };
    let theirs = read(tap, Command::new("sh"))?;
    let ours = read(&tap.host, stage.command(Way::ON_LINK, "sh"))?;
    let is_missing = |line: &&String| {
        let (file, _) = line.split_once('=').unwrap_or_default();
        let is_alike = ALIKE.iter().any(|name| file.ends_with(&format!("/{name}")));
        let matches = |our: &String| {
            if is_alike { our == *line } else { our.starts_with(&format!("{file}=")) }
        };
        !ours.iter().any(matches) && !LACKED.iter().any(|part| file.contains(part))
    };
    let missing: Vec<_> = theirs.iter().filter(is_missing).collect();
    ensure!(
        theirs.len() > 50 && missing.is_empty(),
        "of {} files, it lacks {missing:?}",
        theirs.len()
    );
    Ok(())
}

/// perftest's client may connect a second time before its server listens again, and crashes if it
/// is rejected. If the rejection is lost, the connection manager asks again by itself.
fn lose_rejections(host: &Host) -> Result<()> {
    // In bits from the UDP header: queue pair 1, and the attribute of a rejection.
    let rule = ["@th,104,24 1 @th,352,16 0x12 drop".to_owned()];
    ["input", "output"].iter().try_for_each(|hook| host.filter("nftables", hook, &rule))
}

fn ends<'a>(stage: &'a Stage, tap: &'a Tap, family: Family, server: usize) -> Result<Ends<'a>> {
    // Only the connection manager uses IPv6 here, and it finds the GIDs for itself.
    if family == Family::V6 {
        tap.add_ipv6()?;
    }
    let mut ends = [
        End { machine: &tap.host, device: Device::Soft0(stage, Way::ON_LINK), gid_index: 0 },
        End { machine: tap, device: Device::Rxe0, gid_index: 1 },
    ];
    ends.rotate_left(server);
    Ok(Ends { ends, address: family.address(server) })
}

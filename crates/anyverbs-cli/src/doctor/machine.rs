//! What the kernel allows this user.

use std::process::{self, Stdio};

use anyverbs_preload::files::{FLAW, LIBRARIES};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Check, Status, probe};
use crate::network::Network;

pub(super) fn check(network: &Network, has_card: bool) -> Vec<Check> {
    let mut checks = vec![locked_memory(has_card), process_vm(), userfaultfd()];
    checks.extend(preloaded_library());
    checks.extend(card_on_udp_port(network));
    checks
}

/// Cargo shows a build's warnings only for a checkout, so they are repeated here.
fn preloaded_library() -> Option<Check> {
    let fix = match LIBRARIES {
        [] => "`run` and `env` need it; install a C toolchain for glibc, and this command again",
        _ => "install again with `cargo install --locked`",
    };
    (!FLAW.is_empty()).then(|| Check::new("preloaded library", Status::Warning, FLAW, fix))
}

fn locked_memory(has_card: bool) -> Check {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // The capability counts only outside user namespaces.
    let ids = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_exempt = is_exempt && ids.split_whitespace().eq(["0", "0", "4294967295"]);
    judge_limit(getrlimit(Resource::Memlock).current.filter(|_| !is_exempt), has_card)
}

fn judge_limit(limit: Option<u64>, has_card: bool) -> Check {
    const NAME: &str = "locked memory";
    match limit.map(|bytes| bytes / 1024) {
        None => Check::ok(NAME, "there is no limit"),
        Some(kib) if has_card => Check::new(
            NAME,
            Status::Warning,
            format_args!("a process can register only {kib} KiB with a card"),
            "put `* - memlock unlimited` in /etc/security/limits.conf, or give a service \
             LimitMEMLOCK=infinity or a container --ulimit memlock=-1",
        ),
        Some(kib) => Check::ok(NAME, format_args!("the limit is {kib} KiB, and soft0 locks none")),
    }
}

/// A child reads its parent, which Yama refuses just as it does between unrelated processes.
fn process_vm() -> Check {
    const NAME: &str = "process_vm";
    let (pid, address) = (process::id().to_string(), probe::WORD.as_ptr().addr().to_string());
    let Err(error) = probe::run_in_child(&["read", &pid, &address], Stdio::null()) else {
        return Check::ok(NAME, "processes can copy to and from each other's private memory");
    };
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let cure = match yama.trim() {
        "1" | "2" => "run `sysctl kernel.yama.ptrace_scope=0`",
        "3" => "boot with kernel.yama.ptrace_scope=0",
        _ => "have the sandbox allow process_vm_readv and process_vm_writev",
    };
    let finding = format!("{error:#}, so soft0 reaches private memory more slowly");
    let fix = format!("allocate from the library or a pool, or {cure}");
    Check::new(NAME, Status::Warning, finding, fix)
}

fn userfaultfd() -> Check {
    const NAME: &str = "userfaultfd";
    let Err(error) = anyverbs_preload::check_unmap_events() else {
        return Check::ok(NAME, "soft0 refuses requests to memory that is freed while registered");
    };
    let cure = match Errno::from_io_error(&error) {
        Some(Errno::PERM | Errno::ACCESS) => {
            "have the sandbox allow userfaultfd (before Linux 5.11, run \
             `sysctl vm.unprivileged_userfaultfd=1`)"
        }
        Some(Errno::OPNOTSUPP) => "use Linux 5.7 or later on x86-64, or 6.10 or later on arm64",
        _ => "run where userfaultfd is offered: a kernel with CONFIG_USERFAULTFD, and no Valgrind",
    };
    let finding = format!(
        "the kernel refuses it: {error}, so a request to memory that was freed while registered \
         can crash the program or reach other data"
    );
    Check::new(NAME, Status::Warning, finding, format!("deregister before freeing, or {cure}"))
}

/// A message to this host would arrive all the same, since it does not pass the card.
fn card_on_udp_port(network: &Network) -> Option<Check> {
    let sentence = network.card_on_udp_port()?;
    Some(Check::failed("netdev", Status::Warning, sentence, "use --udp-port on every host"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_limit_matters_only_with_a_card() {
        let limited = judge_limit(Some(64 << 10), true);
        assert!(limited.status == Status::Warning && limited.finding.contains("64 KiB"));
        assert_eq!(judge_limit(Some(64 << 10), false).status, Status::Ok);
        assert_eq!(judge_limit(None, true).status, Status::Ok);
    }
}

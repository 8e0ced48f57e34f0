//! `anyverbs doctor`, on machines that lack one thing or another.
#![forbid(unsafe_code)]

mod report;

use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;
use std::process::Command;

use anyverbs_support::udp;
use report::Report;

/// On a machine with no rdma-core and no GPU runtime.
fn doctor() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyverbs"));
    command.args(["doctor", "--udp-port", &udp::port().to_string()]).env_clear();
    for name in ["ANYVERBS_LIBIBVERBS", "ANYVERBS_LIBAMDHIP64", "ANYVERBS_LIBCUDA"] {
        command.env(name, "/nonexistent/library.so");
    }
    command
}

/// The same, with a C library preloaded that is built in `folder`.
fn doctor_with(source: &str, folder: &Path) -> Command {
    std::fs::write(folder.join("refuse.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["-shared", "-fPIC", "-o", "refuse.so", "refuse.c"]);
    assert!(cc.status().unwrap().success());
    let mut command = doctor();
    command.current_dir(folder).env("LD_PRELOAD", "./refuse.so");
    command
}

fn has_card() -> bool {
    Path::new("/sys/class/infiniband").read_dir().is_ok_and(|mut it| it.next().is_some())
}

#[test]
fn cards_that_are_passed_over_are_named_with_the_reason() {
    const CARDS: &str = "efa,iwarp,mlx5+no_gid,mlx5+link_local,mlx5+old";
    let report = Report::of(doctor().envs(anyverbs_card_doubles::variables(CARDS)));
    report.expect("efa_0", "warning", &["own transport", "pass over"]);
    report.expect("iwarp_1", "warning", &["iWARP", "RoCE mode"]);
    report.expect("mlx5_2 port 1", "warning", &["no GID", "IP address"]);
    report.expect("mlx5_3 port 1", "warning", &["link-local", "IP address"]);
    report.expect("mlx5_4 port 1", "ok", &["active"]);
    report.expect("mlx5_4 fork", "warning", &["exec", "Linux 5.12"]);

    let mut info = Command::new(env!("CARGO_BIN_EXE_anyverbs"));
    info.arg("info").env_clear().envs(anyverbs_card_doubles::variables(CARDS));
    let text = String::from_utf8(info.output().unwrap().stdout).unwrap();
    let choice = text.lines().next().unwrap();
    assert!(choice.starts_with("default: mlx5_4"), "{text}");
    assert!(
        ["EFA", "iWARP", "no GID", "link-local"].iter().all(|it| choice.contains(it)),
        "{text}"
    );
}

#[test]
fn bare_machine_has_soft0_and_is_told_what_else_it_could_have() {
    let report = Report::of(&mut doctor());
    let missing = if has_card() { "problem" } else { "absent" };
    report.expect("rdma-core", missing, &["/nonexistent/library.so", "install libibverbs1"]);
    report.expect("soft0", "ok", &["shared memory"]);
    report.expect("udp", "ok", &[&format!("UDP port {} of 127.0.0.1", udp::port())]);
    report.expect("locked memory", "ok", &["limit"]);
    report.expect("hip", "absent warning", &["no HIP runtime", "install ROCm"]);
    report.expect("cuda", "absent warning", &["no CUDA runtime", "install NVIDIA's driver"]);
    report.expect("dma-buf", "ok absent", &["Linux"]);
}

#[test]
fn text_has_a_line_for_each_check_and_each_fix() {
    let text = String::from_utf8(doctor().output().unwrap().stdout).unwrap();
    let mut lines = text.lines();
    for check in Report::of(&mut doctor()).0 {
        let (line, field) = (lines.next().unwrap(), |name: &str| check[name].as_str().unwrap());
        assert!(line.starts_with(field("status")) && line.ends_with(field("finding")), "{line}");
        if check["fix"].is_string() {
            assert_eq!(lines.next().unwrap().trim(), format!("fix: {}", field("fix")));
        }
    }
    assert_eq!(lines.next(), None);
}

#[test]
fn taken_udp_port_is_a_problem_only_for_those_who_need_it() {
    let _squatter = UdpSocket::bind((Ipv4Addr::LOCALHOST, udp::port())).unwrap();
    let words = ["is taken", "ANYVERBS_UDP_PORT"];
    Report::of(&mut doctor()).expect("udp", "warning", &words);
    Report::of(doctor().args(["--transport", "udp"])).expect("udp", "problem", &words);
}

#[test]
fn bad_setting_is_a_problem_of_soft0s() {
    let report = Report::of(doctor().env("ANYVERBS_SERVED", "perhaps"));
    report.expect("soft0", "problem", &["ANYVERBS_SERVED", "1 or 0"]);
}

#[test]
fn refused_process_vm_is_a_warning_with_the_way_round() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = "#include <errno.h>\nlong process_vm_readv(void) { errno = EPERM; return -1; }";
    let report = Report::of(&mut doctor_with(source, folder.path()));
    report.expect("process_vm", "warning", &["Operation not permitted", "or a pool"]);
}

#[test]
fn refused_userfaultfd_is_a_warning_with_the_way_round() {
    Report::of(&mut doctor()).expect("userfaultfd", "ok warning", &["freed while registered"]);
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = "
        #include <errno.h>
        #include <linux/filter.h>
        #include <linux/seccomp.h>
        #include <sys/prctl.h>
        #include <sys/syscall.h>
        __attribute__((constructor)) static void refuse(void) {
            struct sock_filter steps[] = {
                BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
            };
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 4, steps });
        }";
    let report = Report::of(&mut doctor_with(source, folder.path()));
    report.expect("userfaultfd", "warning", &["Operation not permitted", "the sandbox"]);
    report.expect("soft0", "ok", &["shared memory"]);
}

fn with_gpus() -> Command {
    let (mut command, library) = (doctor(), anyverbs_doubles::library());
    command.env("ANYVERBS_LIBAMDHIP64", &library).env("ANYVERBS_LIBCUDA", &library);
    command
}

#[test]
fn each_gpu_shares_memory_with_a_second_process() {
    let report = Report::of(&mut with_gpus());
    report.expect("hip", "ok", &["6.3"]);
    report.expect("cuda", "ok", &["12.8"]);
    for vendor in ["hip", "cuda"] {
        let (best, lesser) = (format!("{vendor}:0"), format!("{vendor}:1"));
        report.expect(&best, "ok", &["shares virtual memory", "shares stream-ordered"]);
        report.expect(&lesser, "ok", &["shares virtual memory", "cannot export stream-ordered"]);
        report.expect(&format!("{best} dma-buf"), "ok", &["as a dma-buf"]);
        report.expect(&format!("{lesser} with soft0"), "ok", &["registers"]);
    }
    report.expect("cuda:1 dma-buf", "absent ok", &["none", "peer"]);
}

#[test]
fn runtime_that_is_old_or_has_no_gpu_is_reported() {
    let report = Report::of(with_gpus().env("DOUBLE_HIP", "50731921"));
    report.expect("hip", "warning", &["HIP is at 5.7", "upgrade ROCm"]);
    let report = Report::of(with_gpus().env("DOUBLE_GPUS", ""));
    report.expect("cuda", "absent warning", &["finds no device", "driver"]);
}

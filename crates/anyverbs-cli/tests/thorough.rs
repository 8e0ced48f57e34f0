//! `anyverbs doctor --thorough`, on `soft0`, on cards, and on GPU runtimes that work, crash, hang or lie.
#![forbid(unsafe_code)]

mod report;

use std::process::Command;
use std::time::{Duration, Instant};

use anyverbs_support::udp;
use report::Report;

const DEVICE_CHECKS: [&str; 17] = [
    "open",
    "SEND",
    "SEND with immediate",
    "WRITE",
    "WRITE with immediate",
    "READ",
    "inline",
    "atomics",
    "batches",
    "drain",
    "UC",
    "UD",
    "SRQ",
    "type 1 windows",
    "type 2 windows",
    "SEND with invalidate",
    "connect by address",
];

/// On a machine with no rdma-core and no GPU runtime.
fn doctor() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyverbs"));
    command.args(["doctor", "--thorough", "--udp-port", &udp::port().to_string()]).env_clear();
    for name in ["ANYVERBS_LIBIBVERBS", "ANYVERBS_LIBAMDHIP64", "ANYVERBS_LIBCUDA"] {
        command.env(name, "/nonexistent/library.so");
    }
    // A crash leaves any core file here.
    command.current_dir(env!("CARGO_TARGET_TMPDIR"));
    command
}

/// The same with one GPU of each vendor, whose runtime has this bug.
fn with_gpus(bug: &str) -> Command {
    let (mut command, library) = (doctor(), anyverbs_doubles::library());
    command.env("ANYVERBS_LIBAMDHIP64", &library).env("ANYVERBS_LIBCUDA", &library);
    command.env("DOUBLE_GPUS", "0").env("DOUBLE_BUG", bug);
    command
}

impl Report {
    #[track_caller]
    fn expect_soft0_works(&self) {
        DEVICE_CHECKS.iter().for_each(|name| self.expect(&format!("soft0 {name}"), "ok", &[]));
    }

    #[track_caller]
    fn expect_gpu_works(&self, gpu: &str) {
        for verb in ["SEND", "WRITE", "READ"] {
            self.expect(&format!("{gpu} with soft0 {verb}"), "ok", &["into the GPU and out"]);
        }
    }
}

#[test]
fn soft0_passes_every_check_on_both_transports() {
    for transport in ["auto", "udp"] {
        let report = Report::of(doctor().args(["--transport", transport]));
        report.expect_soft0_works();
        report.expect("udp", "ok", &[&format!("UDP port {}", udp::port())]);
        report.expect("soft0 connect by address", "ok", &["127.0.0.1"]);
    }
}

#[test]
fn text_starts_with_the_versions() {
    let text = String::from_utf8(with_gpus("").output().unwrap().stdout).unwrap();
    let head = &text[..text.find(" rdma-core ").unwrap()];
    let page = format!("pages of {} bytes", rustix::param::page_size());
    let uname = rustix::system::uname();
    let system = [uname.release(), uname.machine()].map(|it| it.to_str().unwrap());
    assert!(head.lines().next().unwrap().ends_with(env!("CARGO_PKG_VERSION")), "{head}");
    for words in [&page, system[0], system[1], "ANYVERBS_LIBCUDA=", "version 6.3", "version 12.8"] {
        assert!(head.contains(words), "{words} is not in {head}");
    }
    assert!(text.lines().any(|it| it.starts_with("skipped  hip:0 with soft0 flush")), "{text}");
}

#[test]
fn gpu_memory_moves_both_ways_and_a_needless_flush_is_skipped() {
    let report = Report::of(&mut with_gpus(""));
    for gpu in ["hip:0", "cuda:0"] {
        report.expect(gpu, "ok", &["shares virtual memory"]);
        report.expect_gpu_works(gpu);
        report.expect(&format!("{gpu} with soft0 flush"), "skipped", &["nothing is flushed"]);
    }
}

#[test]
fn cards_pass_what_they_have_and_the_rest_is_skipped() {
    const CARDS: &str = "mlx5+peermem,bnxt_re+peermem,irdma+peermem,erdma+peermem,hns+peermem,efa";
    let report = Report::of(with_gpus("").envs(anyverbs_card_doubles::variables(CARDS)));
    let windows = ["type 1 windows", "type 2 windows", "SEND with invalidate"];
    for (card, lacks) in [
        ("mlx5_0", vec![]),
        ("bnxt_re_1", [&["UC"], &windows[..]].concat()),
        ("irdma_2", vec!["UC", "SRQ", "atomics"]),
        ("erdma_3", [&["UC", "UD", "SRQ"], &windows[..]].concat()),
        ("hns_4", [&["UC"], &windows[..]].concat()),
    ] {
        for name in DEVICE_CHECKS {
            let status = if lacks.contains(&name) { "skipped" } else { "ok" };
            report.expect(&format!("{card} {name}"), status, &[]);
        }
        for gpu in ["hip:0", "cuda:0"] {
            let sends = if card == "hns_4" { "skipped" } else { "ok" };
            for (verb, status) in [("SEND", sends), ("WRITE", "ok"), ("READ", "ok")] {
                report.expect(&format!("{gpu} with {card} {verb}"), status, &[]);
            }
        }
    }
    assert!(report.0.iter().all(|check| check["status"] != "problem"));
}

#[test]
fn what_a_device_lacks_is_skipped_with_the_reason() {
    let report = Report::of(doctor().env("ANYVERBS_LINK", "infiniband"));
    report.expect("soft0 connect by address", "skipped", &["InfiniBand"]);
    report.expect("soft0 UD", "ok", &[]);
}

#[test]
fn device_that_does_not_open_has_the_librarys_sentence_and_passes_nothing() {
    let report = Report::of(with_gpus("").env("ANYVERBS_SERVED", "perhaps"));
    report.expect("soft0 open", "problem", &["cannot open soft0", "ANYVERBS_SERVED", "1 or 0"]);
    report.expect("cuda:0 with soft0", "skipped", &["ANYVERBS_SERVED"]);
    assert!(report.find("soft0 SEND").or(report.find("cuda:0 with soft0 SEND")).is_none());
}

#[test]
fn request_that_fails_is_named_with_its_length_and_status() {
    let report = Report::of(doctor().env("ANYVERBS_FAULT", "request=5:RETRY_EXC_ERR"));
    report.expect("soft0 READ", "problem", &["a READ of 5 bytes", "retries exceeded"]);
    report.expect("soft0 batches", "problem", &["a batch of 3 fails after 2 requests"]);
    report.expect("soft0 atomics", "ok", &[]);
}

#[test]
fn bytes_that_do_not_arrive_are_a_problem() {
    let report = Report::of(&mut with_gpus("cuMemcpyHtoDAsync_v2=ignore"));
    for verb in ["SEND", "WRITE", "READ", "flush"] {
        report.expect(&format!("cuda:0 with soft0 {verb}"), "problem", &["bytes are wrong"]);
    }
    report.expect_gpu_works("hip:0");
}

#[test]
fn crash_costs_only_its_own_check() {
    let report = Report::of(&mut with_gpus("cuMemGetHandleForAddressRange=abort"));
    report.expect("cuda:0 dma-buf", "problem", &["SIGABRT", "has crashed"]);
    report.expect_gpu_works("cuda:0");
    report.expect_soft0_works();

    let report = Report::of(&mut with_gpus("cuInit=abort"));
    report.expect("cuda", "problem", &["SIGABRT"]);
    report.expect_gpu_works("hip:0");
}

#[test]
fn hang_costs_only_its_own_check() {
    let start = Instant::now();
    let report = Report::of(&mut with_gpus("cuMemGetHandleForAddressRange=hang"));
    assert!(start.elapsed() < Duration::from_secs(60));
    report.expect("cuda:0 dma-buf", "problem", &["did not answer"]);
    report.expect_gpu_works("cuda:0");
}

#[test]
fn checks_that_get_no_time_are_warnings() {
    // Each of the five checks that copy from the GPU uses up a quarter of the time.
    let report = Report::of(with_gpus("cuMemcpyDtoHAsync_v2=hang").args(["--time-limit", "16"]));
    report.expect("cuda:0 with soft0 flush", "warning", &["time ran out", "--time-limit"]);
}

#[test]
fn gpu_that_cannot_import_stream_ordered_pools_is_still_tried() {
    let mut command = with_gpus("");
    let report = Report::of(command.env("DOUBLE_GPUS", "1,0").env("DOUBLE_PEERS", "0"));
    report.expect("hip:1", "warning", &["shares virtual memory", "HIP_VISIBLE_DEVICES"]);
    report.expect_gpu_works("hip:1");
}

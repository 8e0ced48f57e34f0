//! The `anyverbs` command, run as a user would, on a machine where rdma-core is missing.
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use anyverbs_support::udp;
use serde_json::{Value, json};

anyverbs_doubles::install!();

const MISSING: &str = "/nonexistent/libibverbs.so.1";

fn command(libibverbs: &str, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyverbs"));
    command.env("ANYVERBS_LIBIBVERBS", libibverbs).args(args.split(' '));
    command.env_remove("ANYVERBS_DEVICE").env_remove("ANYVERBS_GID_INDEX").envs(udp::variable());
    command
}

fn run_with(libibverbs: &str, args: &str) -> Output {
    command(libibverbs, args).output().unwrap()
}

#[track_caller]
fn text_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json_of(output: Output) -> Value {
    serde_json::from_str(&text_of(output)).unwrap()
}

#[track_caller]
fn bench(flags: &str) -> Vec<Value> {
    let rows = json_of(run_with(MISSING, format!("bench --json --millis 5 {flags}").trim()));
    let rows = rows.as_array().unwrap().clone();
    for row in &rows {
        let positive = |field| row[field].as_f64().is_some_and(|value| value > 0.0);
        let (unit, fields) = match row["measure"].as_str().unwrap() {
            "latency" => ("ns", 8),
            "rate" => ("M/s", 6),
            _ => ("GB/s", 6),
        };
        assert!(row["unit"] == unit && positive("value"), "{row}");
        let fields = fields + usize::from(row["op"] == "pages");
        assert_eq!(row.as_object().unwrap().len(), fields, "{row}");
        if unit == "ns" {
            assert!(positive("p50") && row["p50"].as_f64() <= row["p99"].as_f64(), "{row}");
        }
    }
    rows
}

fn case(row: &Value) -> Value {
    json!([row["op"], row["measure"], row["size"], row["memory"]])
}

#[test]
fn bench_runs_on_several_queue_pairs_and_two_completion_queues() {
    let line = "bench --json --millis 2 --memory library --size 8,512,4K --qps 3 --cqs 2";
    let rows = json_of(run_with(MISSING, line));
    assert_eq!(rows.as_array().unwrap().len(), 29);
    for row in rows.as_array().unwrap() {
        assert!(row["qps"] == 3 && row["cqs"] == 2 && row["value"].as_f64() > Some(0.0), "{row}");
    }
}

#[test]
fn info_shows_the_default_device_with_its_port_gids_and_limits() {
    let text = text_of(run_with(MISSING, "info"));
    for line in ["default: soft0 port 1", "port 1: active", "GID 0: ::ffff:127.0.0.1", "max_sge"] {
        assert!(text.contains(line), "{line:?} is not in:\n{text}");
    }
}

#[test]
fn info_json_has_the_same_facts() {
    let info = json_of(run_with(MISSING, "info --json"));
    assert_eq!(info["default"], json!({ "device": "soft0", "port": 1, "gid_index": 0 }));
    let (device, port) = (&info["devices"][0], &info["devices"][0]["ports"][0]);
    assert_eq!(device["limits"]["max_inline_data"], 1024);
    assert_eq!(device["limits"]["xrc"], true);
    assert_eq!([&port["state"], &port["link_layer"]], ["active", "ethernet"]);
    assert_eq!(port["gids"][0]["gid"], "::ffff:127.0.0.1");
}

#[test]
fn missing_or_broken_rdma_core_leaves_soft0_and_a_reason() {
    let not_a_library = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for library in [MISSING, not_a_library, "libm.so.6"] {
        let info = json_of(run_with(library, "info --json"));
        assert_eq!(info["devices"].as_array().unwrap().len(), 1);
        assert_eq!(info["devices"][0]["name"], "soft0");
        let why = info["why_no_card"].as_str().unwrap();
        assert!(why.contains("rdma-core cannot be loaded") && why.contains(library), "{why}");
        assert!(text_of(run_with(library, "info")).contains(why));
    }
}

#[test]
fn bench_measures_every_operation_on_both_memories_by_default() {
    let mut expected = Vec::new();
    for op in ["send", "write", "read", "atomic"] {
        for (measure, size) in [("latency", 8), ("rate", 8), ("bandwidth", 1 << 20)] {
            if (op, measure) != ("atomic", "bandwidth") {
                expected.extend(["library", "private"].map(|it| json!([op, measure, size, it])));
            }
        }
    }
    assert_eq!(bench("").iter().map(case).collect::<Vec<_>>(), expected);
}

#[test]
fn bench_measures_every_operation_on_both_vendors_gpus() {
    for flags in ["auto", "udp"].map(network) {
        let rows = bench(&format!("--memory hip,cuda {flags}"));
        let memories: Vec<_> = rows.iter().map(|row| row["memory"].as_str().unwrap()).collect();
        assert_eq!(memories, ["hip", "cuda"].repeat(11));
    }
}

#[test]
fn bench_names_a_missing_gpu_runtime_before_it_measures() {
    let mut bench = command(MISSING, "bench --memory library,cuda");
    let output = bench.env("ANYVERBS_LIBCUDA", "/nonexistent/libcuda.so.1").output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains("/nonexistent/libcuda.so.1") && !message.contains("1/"), "{message}");
}

/// `anyverbs bench --listen`, which is ended when this is dropped.
struct Server(Child);

impl Server {
    /// Returns it with a way to read what it says, and its address.
    fn start(flags: &str) -> (Self, impl Iterator<Item = String> + use<>, String) {
        let mut command = command(MISSING, &format!("bench --listen 127.0.0.1:0 {flags}"));
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        let server = Self(child);
        let address = lines.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()));
        (server, lines, address.unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn network(transport: &str) -> String {
    format!("--transport {transport} --udp-port {}", udp::port())
}

#[test]
fn bench_measures_udp_on_loopback() {
    assert_eq!(bench(&format!("--size 8 --memory private {}", network("udp"))).len(), 11);
}

#[test]
fn listener_serves_one_client_and_exits() {
    for flags in ["auto", "udp"].map(network) {
        let (mut server, _lines, address) = Server::start(&flags);
        let rows = bench(&format!("--size 8,5000 --memory library --connect {address} {flags}"));
        assert_eq!(rows.len(), 20);
        assert!(server.0.wait().unwrap().success());
    }
}

#[test]
fn bench_moves_pages_through_the_engine_here_and_to_a_listener() {
    let rows = bench(
        "--op pages,read --measure bandwidth --pages 300 --size 100 --memory library,private,cuda",
    );
    let of =
        |op| ["library", "private", "cuda"].map(|memory| json!([op, "bandwidth", 100, memory]));
    assert_eq!(Vec::from_iter(rows.iter().map(case)), [of("pages"), of("read")].concat());
    assert_eq!(rows[0]["pages"], 300);

    let flags = network("udp");
    let (mut server, _lines, address) = Server::start(&flags);
    assert_eq!(
        bench(&format!("--op pages --pages 20 --connect {address} {flags}"))[1]["size"],
        32768
    );
    assert!(server.0.wait().unwrap().success());
}

#[test]
fn listener_fails_when_its_client_is_killed() {
    let flags = network("udp");
    let (mut server, mut lines, address) = Server::start(&flags);
    let arguments = format!("bench --op read --millis 60000 --connect {address} {flags}");
    let mut client = command(MISSING, &arguments).stderr(Stdio::piped()).spawn().unwrap();
    let progress = BufReader::new(client.stderr.as_mut().unwrap()).lines();
    let has_begun = progress.map(Result::unwrap).any(|line| line.starts_with("1/"));
    client.kill().unwrap();
    client.wait().unwrap();
    assert!(has_begun && lines.any(|line| line.starts_with("anyverbs: ")));
    assert_eq!(server.0.wait().unwrap().code(), Some(1));
}

#[test]
fn bench_takes_odd_sizes() {
    let sizes: Vec<_> =
        bench("--size 1,49,4097,33K").iter().map(|row| row["size"].as_u64().unwrap()).collect();
    // Three operations and three measures, each on two memories.
    assert_eq!(sizes, [1, 49, 4097, 33 << 10].map(|size| [size; 2]).concat().repeat(9));
}

#[test]
fn bench_measures_only_what_its_flags_name() {
    let rows = bench("--op atomic --measure rate --size 8 --memory private --device soft0");
    assert_eq!(
        rows.iter().map(case).collect::<Vec<_>>(),
        [json!(["atomic", "rate", 8, "private"])]
    );
}

#[test]
fn bench_prints_a_table_and_keeps_progress_off_it() {
    let output = run_with(MISSING, "bench --millis 5 --op send --measure rate --memory library");
    assert!(String::from_utf8_lossy(&output.stderr).contains("1/1 8 B send rate"));
    let table = text_of(output);
    let lines: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines.len(), 2, "{table}");
    assert_eq!(lines[0], ["op", "measure", "size", "memory", "value", "unit", "p50", "p99"]);
    assert_eq!(lines[1][..5], ["send", "rate", "8", "B", "library"]);
}

#[test]
fn bad_arguments_fail_with_the_way_out() {
    for (args, code, advice) in [
        ("frobnicate", 2, "--help"),
        ("info --yaml", 2, "--yaml"),
        ("info --netdev nosuch0", 1, "the interfaces that have an address are lo"),
        ("bench --transport tcp", 2, "auto, udp"),
        ("bench --udp-port 0", 2, "1..=65535"),
        ("bench --listen 127.0.0.1", 1, "HOST:PORT"),
        ("bench --listen 127.0.0.1:0 --size 8", 2, "cannot be used with"),
        ("bench --op copy", 2, "send, write, read, atomic"),
        ("bench --op pages --pages 0", 2, "1..=1048576"),
        ("bench --op pages --size 2M", 1, "1000 pages of 2097152 bytes, but can be 1 to 512"),
        ("bench --op pages --measure rate", 1, "measures only bandwidth"),
        ("bench --memory gpu", 2, "library, private, hip, cuda"),
        ("bench --millis 0", 2, "1..=60000"),
        ("bench --size 0", 2, "a size is 1 to"),
        ("bench --size 2G", 2, "a size is 1 to"),
        ("bench --size 99999999999999999999", 2, "a size is 1 to"),
        ("bench --op atomic --size 16", 1, "always 8 bytes"),
        ("bench --json --device nosuch0", 1, "no such device; this machine has soft0"),
    ] {
        let output = run_with(MISSING, args);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{args}: {message}");
        assert!(output.stdout.is_empty() && message.contains(advice), "{args}: {message}");
    }
}

#[test]
fn completions_offer_the_visible_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = text_of(run_with(MISSING, &format!("completions {shell}")));
        assert!(script.contains("doctor") && script.contains("udp-port"), "{script}");
        assert!(!script.contains("bench-peer"), "{script}");
    }
}

#[test]
fn man_writes_a_page_for_each_visible_command() {
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("man 1");
    text_of(command(MISSING, "man").arg(&pages).output().unwrap());
    let page = |name: &str| std::fs::read_to_string(pages.join(name));
    assert!(page("anyverbs.1").unwrap().contains(r"anyverbs\-run(1)"));
    assert!(page("anyverbs-run.1").unwrap().contains(r"\-\-fault"));
    assert!(page("anyverbs-bench-peer.1").is_err());
}

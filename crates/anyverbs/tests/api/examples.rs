//! The examples, run as the programs that a plain `cargo test` builds.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{self, Command, Output, Stdio};
use std::{env, fs, thread};

use anyverbs_support::udp;

use crate::harness::*;

fn example(name: &str) -> Option<impl Fn() -> Command> {
    let path = env::current_exe().unwrap().parent()?.with_file_name("examples").join(name);
    if !path.exists() {
        skip("the examples are not built; run `cargo build --examples`");
        return None;
    }
    Some(move || Command::new(&path))
}

/// A directory of the current test's own, which is removed afterwards.
struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let name = format!("anyverbs-{}-{}", process::id(), thread::current().name().unwrap());
        let path = env::temp_dir().join(name);
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[track_caller]
fn assert_ends(output: &Output, code: i32, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && message.contains(words), "{message}");
}

#[test]
fn hello_prints_what_it_received() {
    let Some(hello) = example("hello") else { return };
    let output = hello().output().unwrap();
    assert!(output.stdout.starts_with(b"received \"hello\""), "{output:?}");
}

/// Has an example use `soft0` on loopback, with this transport.
fn on_soft0<'a>(command: &'a mut Command, transport: &str) -> &'a mut Command {
    command.env("ANYVERBS_DEVICE", "soft0").env("ANYVERBS_TRANSPORT", transport);
    command.env("ANYVERBS_UDP_PORT", udp::port().to_string())
}

#[test]
fn connect_checks_its_bytes_between_two_processes() {
    let Some(connect) = example("connect") else { return };
    assert_ends(&connect().arg("dial").output().unwrap(), 1, "usage");
    for transport in ["auto", "udp"] {
        let mut server = connect();
        on_soft0(&mut server, transport).args(["listen", "127.0.0.1:0"]).stdout(Stdio::piped());
        let mut server = server.spawn().unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address = lines.next().unwrap().replace("listening on ", "");
        let client = on_soft0(&mut connect(), transport).args(["dial", &address]).output().unwrap();
        if !client.status.success() {
            server.kill().unwrap();
        }
        let status = server.wait().unwrap();
        assert_ends(&client, 0, "");
        assert!(status.success() && lines.next().unwrap().starts_with("checked a SEND"));
    }
}

#[test]
fn echo_serves_a_thousand_clients_with_few_descriptors() {
    let Some(echo) = example("echo") else { return };
    for transport in ["auto", "udp"] {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"ulimit -n 128 && exec "$0""#]).arg(echo().get_program());
        let output = on_soft0(&mut shell, transport).output().unwrap();
        assert!(output.stdout.starts_with(b"1000 clients checked"), "{output:?}");
    }
}

#[test]
fn hyper_serves_both_versions_of_http() {
    let Some(http) = example("http") else { return };
    for transport in ["auto", "udp"] {
        let output = on_soft0(&mut http(), transport).output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&output.stdout).matches("checked").count(),
            2,
            "{output:?}"
        );
    }
}

#[test]
fn copy_file_replaces_the_target_with_a_file_of_any_size() {
    let Some(copy_file) = example("copy_file") else { return };
    let scratch = Scratch::new();
    let [source, target] = ["source", "target"].map(|name| scratch.0.join(name));
    for len in [(3 << 20) + 1, 1, 0] {
        fs::write(&source, pattern(len, 0)).unwrap();
        let output = copy_file().args([&source, &target]).output().unwrap();
        assert_ends(&output, 0, &format!("copied {len} bytes"));
        assert_bytes(&fs::read(&target).unwrap(), &pattern(len, 0));
    }
}

#[test]
fn copy_file_copies_from_a_pipe_to_a_pipe() {
    let Some(copy_file) = example("copy_file") else { return };
    let mut command = copy_file();
    command.args(["/dev/stdin", "/dev/stdout"]).stderr(Stdio::piped());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    thread::spawn(move || input.write_all(&pattern(1_000_000, 0)));
    let output = child.wait_with_output().unwrap();
    assert_ends(&output, 0, "copied 1000000 bytes");
    assert_bytes(&output.stdout, &pattern(1_000_000, 0));
}

#[test]
fn copy_file_fails_with_a_reason_and_harms_no_file() {
    let Some(copy_file) = example("copy_file") else { return };
    let scratch = Scratch::new();
    fs::write(scratch.0.join("file"), "kept").unwrap();
    fs::hard_link(scratch.0.join("file"), scratch.0.join("link")).unwrap();
    for (args, reason) in [
        (&["file"][..], "usage"),
        (&["file", "link"], "are the same file"),
        (&["missing", "file"], "cannot open missing"),
        (&[".", "file"], "is a directory"),
        (&["file", "missing/file"], "cannot create missing/file"),
        (&["file", "/dev/full"], "No space left"),
        (&["/dev/zero", "/dev/full"], "No space left"),
    ] {
        assert_ends(&copy_file().current_dir(&scratch.0).args(args).output().unwrap(), 1, reason);
        assert_eq!(fs::read(scratch.0.join("file")).unwrap(), b"kept");
    }
}

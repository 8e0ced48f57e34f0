//! Running programs in the VM from outside it, through an agent that listens on the tap.
//!
//! A request is a line of JSON with the command line. The answer, once the program has ended,
//! is one with its status and output. Hanging up ends the program.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{self, Command};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use anyverbs_support::program::Program;

use super::Family;
use super::tap::GUEST_END;

/// What the agent prints once it takes requests.
pub(super) const READY: &str = "the agent listens";
/// The client has a time limit of its own.
const LIMIT: Duration = Duration::from_secs(600);
/// Looking more often would take the VM's one slow core from the program.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

fn address() -> SocketAddr {
    (Family::V4.address(GUEST_END), 19999).into()
}

/// The agent's main loop.
pub(crate) fn serve() -> Result<()> {
    let listener = TcpListener::bind(address())?;
    println!("{READY}");
    for stream in listener.incoming() {
        let stream = stream?;
        thread::spawn(move || answer(&stream).inspect_err(|error| eprintln!("{error:#}")));
    }
    Ok(())
}

fn answer(mut stream: &TcpStream) -> Result<()> {
    let words: Vec<String> = serde_json::from_str(&read_line(stream)?)?;
    let (program, arguments) = words.split_first().context("the request names no program")?;
    let mut child = Program::spawn(Command::new(program).args(arguments), LIMIT)?;
    stream.set_read_timeout(Some(POLL_INTERVAL))?;
    let mut is_wanted =
        || stream.read(&mut [0]).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
    while child.is_running()? && is_wanted() {}
    let finished = child.kill()?;
    Ok(writeln!(stream, "{}", serde_json::json!([finished.code(), finished.output]))?)
}

/// Has the agent run a program, and then prints and ends as that did.
pub(crate) fn ask(words: &[String]) -> Result<()> {
    let mut stream = TcpStream::connect(address()).context("cannot reach the VM's agent")?;
    stream.write_all(format!("{}\n", serde_json::json!(words)).as_bytes())?;
    let (code, output): (Option<i32>, String) = serde_json::from_str(&read_line(&stream)?)?;
    print!("{output}");
    io::stdout().flush()?;
    process::exit(code.context("a signal ended the program")?)
}

fn read_line(stream: &TcpStream) -> Result<String> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(line)
}

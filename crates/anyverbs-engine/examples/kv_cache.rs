//! A decode server gets KV caches from a prefill process. One request is aborted while its pages are
//! being written, and then the decode server restarts.
//!
//! `cargo run --example kv_cache --features hip,cuda -- --memory host|hip|cuda`
#![forbid(unsafe_code)]

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, iter};

use anyverbs_engine::pools::{HandleType, Location, Pool};
use anyverbs_engine::{Access, Engine, ErrorKind, Layout, Memory, Ticket};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// A cache is [layer][block], and a request has some blocks in every layer: 1,000 pages in all.
const PAGE: usize = 32 << 10;
const LAYERS: usize = 20;
const BLOCKS: usize = 101;
/// The request that the decode server gives up.
const ABORTED: u64 = 2;
const TIMEOUT: Duration = Duration::from_secs(60);

/// The pages of a request. Each side has a block table of its own.
fn pages(step: usize) -> Layout {
    Layout::pages(PAGE, (0..50).map(|block| block * step % BLOCKS)).repeat(LAYERS, BLOCKS * PAGE)
}

fn contents(request: u64, page: usize) -> Vec<u8> {
    (request << 32 | page as u64).to_le_bytes().repeat(PAGE / 8)
}

/// In one write, since two processes print.
fn say(line: String) {
    eprint!("{}", line + "\n");
}

fn start(address: &str, location: Location) -> Result<(Engine, Memory)> {
    let (engine, len) = (Engine::builder().listen(address).build()?, LAYERS * BLOCKS * PAGE);
    // With a handle type, two GPUs on one host copy to each other directly.
    let cache =
        engine.register(Pool::new(location, len, HandleType::PosixFileDescriptor)?.alloc(len)?)?;
    Ok((engine, cache))
}

/// Prints a ticket for each request. A real server would send it with its request to the prefill.
fn decode(address: &str, location: Location, requests: &[u64]) -> Result {
    let (_engine, cache) = start(address, location)?;
    for &request in requests {
        let lease = cache.lease(pages(37), Access::WRITE)?;
        println!("{}", lease.ticket());
        if request == ABORTED {
            lease.notice().wait_timeout(TIMEOUT).ok_or("the prefill has not begun")??;
            // The next request gets the same pages at once, while the prefill is still writing.
            lease.revoke().wait()?;
            say(format!("decode: aborted request {request}"));
            continue;
        }
        lease.filled().wait_timeout(TIMEOUT).ok_or("no pages came")??;
        lease.revoke().wait()?;
        for (page, range) in pages(37).ranges().enumerate() {
            if cache.allocation().slice(range)?.to_vec()? != contents(request, page) {
                return Err(format!("page {page} of request {request} is wrong").into());
            }
        }
        say(format!("decode: checked the pages of request {request}"));
    }
    Ok(())
}

struct Prefill {
    engine: Engine,
    cache: Memory,
    location: Location,
}

impl Prefill {
    /// Runs a decode server for some requests, and returns its last ticket.
    fn serve(&self, address: &str, requests: &[u64], old: Option<&Ticket>) -> Result<Ticket> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--decode", &self.location.to_string(), address]);
        let mut server = Server(
            command.args(requests.iter().map(u64::to_string)).stdout(Stdio::piped()).spawn()?,
        );
        let mut lines = BufReader::new(server.0.stdout.take().ok_or("there is no pipe")?).lines();
        let mut last = None;
        for &request in requests {
            let ticket = lines.next().ok_or("the decode server has ended")??.parse()?;
            if let Some(old) = old {
                expect(
                    ErrorKind::Stale,
                    self.engine.write(self.cache.view(pages(11)), old).wait(),
                )?;
            }
            self.send(request, last.insert(ticket))?;
        }
        if !server.0.wait()?.success() {
            return Err("the decode server has failed".into());
        }
        Ok(last.ok_or("there was no request")?)
    }

    fn send(&self, request: u64, ticket: &Ticket) -> Result {
        for (page, range) in pages(11).ranges().enumerate() {
            self.cache.allocation().write_at(range.start, &contents(request, page))?;
        }
        let (write, start) =
            (|| self.engine.write(self.cache.view(pages(11)), ticket), Instant::now());
        if request == ABORTED {
            let _begun = self.engine.notify(ticket, "begun");
            return expect(ErrorKind::Revoked, iter::repeat_with(|| write().wait()).collect());
        }
        write().timeout(TIMEOUT).wait()?;
        say(format!(
            "prefill: sent request {request} on {} in {:.1?}",
            self.location,
            start.elapsed()
        ));
        Ok(())
    }
}

fn expect(kind: ErrorKind, result: anyverbs_engine::Result<()>) -> Result {
    match result {
        Err(error) if error.kind() == kind => say(format!("prefill: {error}")),
        other => return Err(format!("a transfer gave {other:?}, and not {kind:?}").into()),
    }
    Ok(())
}

/// Does not outlive a failure here.
struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn run(arguments: &[&str]) -> Result {
    let location = match arguments {
        [] => Location::Host,
        ["--memory", location] => location.parse()?,
        ["--decode", location, address, requests @ ..] => {
            let requests =
                requests.iter().map(|it| it.parse()).collect::<std::result::Result<Vec<_>, _>>()?;
            return decode(address, location.parse()?, &requests);
        }
        _ => return Err("usage: kv_cache [--memory host|hip|cuda]".into()),
    };
    location.query()?;
    let (engine, cache) = start("127.0.0.1:0", location)?;
    let prefill = Prefill { engine, cache, location };
    let old = prefill.serve("127.0.0.1:0", &[1, ABORTED, 3], None)?;
    say(format!("decode: restarting at {}", old.address()));
    prefill.serve(&old.address().to_string(), &[4], Some(&old)).map(drop)
}

fn main() -> ExitCode {
    let arguments =
        Vec::from_iter(env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()));
    let result = run(&Vec::from_iter(arguments.iter().map(String::as_str)));
    u8::from(result.inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}

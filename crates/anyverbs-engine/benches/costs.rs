//! What the engine costs apart from moving bytes, for `cargo xtask compare`.
//!
//! `cargo bench --bench costs -- describe|idle` prints the figure in microseconds, as JSON.

use std::error::Error;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyverbs_engine::pools::{HandleType, Location, Pool};
use anyverbs_engine::{Access, Engine, Layout, Memory, Ticket};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A quarter of each token's bytes, in 750 of 1,000 blocks of 100 tokens, in 80 layers.
fn six_million_blocks() -> Layout {
    let (token, block) = (16, 1600);
    let blocks = (0..750).map(|index| index * 389 % 1000);
    Layout::range(4..8).repeat(100, token).gather(block, blocks).repeat(80, 1000 * block)
}

fn start() -> Result<(Engine, Memory)> {
    let (engine, len) = (Engine::builder().listen("127.0.0.1:0").build()?, 128 << 20);
    let memory = engine.register(Pool::new(Location::Host, len, HandleType::None)?.alloc(len)?)?;
    Ok((engine, memory))
}

/// From nothing to a ticket at the sender: the layout, its checks, the lease and the encoding.
fn describe() -> Result<f64> {
    const TIMES: u32 = 100;
    let ((_engine, memory), start) = (start()?, Instant::now());
    for _ in 0..TIMES {
        let bytes = memory.lease(six_million_blocks(), Access::WRITE)?.ticket().to_bytes();
        if Ticket::from_bytes(&bytes)?.len() != 4 * 6_000_000 || bytes.len() > 2000 {
            return Err("the ticket is wrong, or is not symbolic".into());
        }
    }
    Ok((start.elapsed() / TIMES).as_secs_f64() * 1e6)
}

/// The CPU time in a second of two engines that are connected both ways, with leases open.
fn idle() -> Result<f64> {
    let sides = [start()?, start()?];
    let mut leases = Vec::new();
    for ((engine, source), (_, target)) in sides.iter().zip(sides.iter().rev()) {
        let lease = target.lease(0..32 << 20, Access::WRITE)?;
        engine.write(source.view(0..32 << 20), &lease.ticket()).wait()?;
        leases.push(lease);
    }
    thread::sleep(Duration::from_millis(1500));
    let before = other_threads_nanoseconds()?;
    thread::sleep(Duration::from_secs(1));
    Ok((other_threads_nanoseconds()? - before) as f64 / 1e3)
}

fn other_threads_nanoseconds() -> Result<u64> {
    let mut sum = 0;
    for thread in fs::read_dir("/proc/self/task")? {
        let thread = thread?;
        if thread.file_name() != *std::process::id().to_string() {
            let times = fs::read_to_string(thread.path().join("schedstat"))?;
            sum += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
        }
    }
    Ok(sum)
}

fn main() -> Result<()> {
    for (name, measure) in [("describe", describe as fn() -> _), ("idle", idle)] {
        if env::args().any(|argument| argument == name) {
            println!(r#"[{{"name": "{name}", "unit": "µs", "value": {}}}]"#, measure()?);
        }
    }
    Ok(())
}

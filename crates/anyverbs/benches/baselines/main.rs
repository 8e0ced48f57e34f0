//! The baselines of `cargo xtask compare`, printed as JSON.
//!
//! `cargo bench --bench baselines -- [--millis MS] [NAME]...` measures those named, or all.
#![allow(unsafe_code)]

mod bare;
mod bulk;
mod echo;
mod idle;
mod pages;
mod pair;
mod rate;
mod raw;
mod safe;
mod signals;
mod sockets;

use std::time::Duration;

use pair::Pair;
use rate::Op;
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A name, a unit, and what both processes run.
type Baseline = (&'static str, &'static str, fn(&Pair) -> Result<f64>);

const BASELINES: [Baseline; 25] = [
    ("bare-65536", "GB/s", |pair| bare::bandwidth(pair, 1 << 16, false)),
    ("bare-1048576", "GB/s", |pair| bare::bandwidth(pair, 1 << 20, false)),
    ("bare-read", "GB/s", |pair| bare::bandwidth(pair, 1 << 20, true)),
    ("bare-list", "M/s", bare::list_rate),
    ("bare-line", "ns", signals::cache_line),
    ("bare-eventfd", "ns", signals::eventfds),
    ("safe-events", "ns", signals::completion_events),
    ("async-rdma", "k/s", |pair| echo::messages(pair, 1 << 16)),
    ("async-tcp", "k/s", |pair| echo::bytes(pair, sockets::tcp(pair), 1 << 16)),
    ("stream-64", "k/s", |pair| echo::bytes(pair, sockets::stream(pair), 64)),
    ("unix-64", "k/s", |pair| echo::bytes(pair, sockets::unix(pair), 64)),
    ("stream-65536", "k/s", |pair| echo::bytes(pair, sockets::stream(pair), 1 << 16)),
    ("unix-65536", "k/s", |pair| echo::bytes(pair, sockets::unix(pair), 1 << 16)),
    ("stream-bulk", "GB/s", |pair| bulk::bandwidth(pair, sockets::stream(pair))),
    ("unix-bulk", "GB/s", |pair| bulk::bandwidth(pair, sockets::unix(pair))),
    ("stream-idle-memory", "KiB", |pair| Ok(idle::measure(pair)?.kib)),
    ("stream-idle-cpu", "µs", |pair| Ok(idle::measure(pair)?.cpu_micros)),
    ("bare-pages", "GB/s", pages::bare),
    ("safe-pages", "GB/s", pages::transfer),
    ("safe-send", "M/s", |pair| rate::measure::<safe::Safe<true>>(pair, Op::Send)),
    ("fresh-send", "M/s", |pair| rate::measure::<safe::Safe<false>>(pair, Op::Send)),
    ("raw-send", "M/s", |pair| rate::measure::<raw::Raw>(pair, Op::Send)),
    ("safe-write", "M/s", |pair| rate::measure::<safe::Safe<true>>(pair, Op::Write)),
    ("fresh-write", "M/s", |pair| rate::measure::<safe::Safe<false>>(pair, Op::Write)),
    ("raw-write", "M/s", |pair| rate::measure::<raw::Raw>(pair, Op::Write)),
];

fn find(name: &str) -> Result<Baseline> {
    let found = BASELINES.into_iter().find(|baseline| baseline.0 == name);
    Ok(found.ok_or_else(|| format!("{name} is not one of {:?}", BASELINES.map(|each| each.0)))?)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [flag, name] = &arguments[..]
        && flag == pair::FOLLOW
    {
        return find(name)?.2(&Pair::follow()?).map(drop);
    }
    // `cargo bench` passes this, and `cargo test` does not.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return Ok(());
    }

    let (mut chosen, mut millis) = (Vec::new(), 250);
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--bench" => {}
            "--millis" => millis = arguments.next().ok_or("--millis needs a value")?.parse()?,
            name => chosen.push(find(name)?),
        }
    }
    if chosen.is_empty() {
        chosen.extend(BASELINES);
    }
    let mut rows = Vec::new();
    for (name, unit, measure) in chosen {
        let value = measure(&Pair::lead(name, Duration::from_millis(millis))?)?;
        rows.push(json!({ "name": name, "value": value, "unit": unit }));
    }
    println!("{:#}", json!(rows));
    Ok(())
}

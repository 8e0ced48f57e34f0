//! Running out of descriptors or memory at each step: a clear error, and the device still works.

use std::fs::File;
use std::hint::black_box;
use std::net::Ipv4Addr;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use anyverbs::marker::{Rc, Ud};
use anyverbs::*;
use anyverbs_support::{Memory, try_wait_until};
use rustix::process::Resource;

use crate::Plan;
use crate::side::{Side, long_timeouts};
use crate::usage::{self, MIB, Usage};

const NO_DESCRIPTORS: &[&str] = &["ulimit -n", "Too many open files"];
const NO_MEMORY: &[&str] = &["memory"];

/// Shows that what was made in a shortage works once that is over.
type Proof = Box<dyn FnOnce(&mut Side) -> Result<()>>;
type Step = (&'static str, Memory, fn(&Side) -> anyverbs::Result<Proof>);

fn kept<T: 'static>(made: T) -> Proof {
    Box::new(|_| {
        drop(made);
        Ok(())
    })
}

fn connect(side: &Side) -> anyverbs::Result<Proof> {
    let mut pair = side.pair(&long_timeouts())?;
    Ok(Box::new(move |side| side.check_pair(&mut pair)))
}

fn multicast(side: &Side) -> anyverbs::Result<Proof> {
    let group = Address::multicast(Ipv4Addr::from_bits(0xef80_0000 | std::process::id()));
    let mut qp = side.pd.qp_builder_for::<Ud>(&side.cq).build()?;
    qp.attach_multicast(&group)?;
    let to_group = side.pd.create_ah(&group)?;
    Ok(Box::new(move |side| {
        qp.post_recv(side.buffer(8)?)?;
        qp.post_send(SendRequest::send_to(b"everyone", &to_group))?;
        side.check_exchange(b"everyone")
    }))
}

/// Its sentence must have one of `phrases`.
fn check_refusal(error: &Error, phrases: &[&str]) -> Result<()> {
    let is_named = phrases.iter().any(|phrase| error.to_string().contains(phrase));
    let is_clear = error.kind() == ErrorKind::OutOfResources && is_named;
    ensure!(is_clear, "the error is unclear: {:?}, {error}", error.kind());
    Ok(())
}

fn check_works(side: &mut Side) -> Result<()> {
    connect(side)?(side).context("the device no longer works")
}

/// Takes all descriptors but `spare`.
fn hoard(spare: usize) -> Vec<File> {
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len().saturating_sub(spare));
    files
}

/// Tries with ever more to spare, until `attempt` succeeds. Returns how often it did not.
fn sweep(mut attempt: impl FnMut(usize) -> Result<bool>) -> Result<usize> {
    for spare in 0..200 {
        if attempt(spare).with_context(|| format!("with {spare} to spare"))? {
            return Ok(spare);
        }
    }
    bail!("it never succeeds")
}

pub(crate) fn of_descriptors(_: Plan) -> Result<String> {
    const STEPS: [Step; 8] = [
        ("a channel", Memory::Private, |side| side.pd.device().create_channel().map(kept)),
        ("a connection", Memory::Private, connect),
        ("a connection over UDP", Memory::Udp, connect),
        ("a group", Memory::Private, multicast),
        ("a group over UDP", Memory::Udp, multicast),
        ("a listener", Memory::Private, |side| side.pd.device().listen("127.0.0.1:0").map(kept)),
        ("a listener on UDP", Memory::Udp, |side| side.pd.device().listen("127.0.0.1:0").map(kept)),
        ("an XRC domain", Memory::Private, |side| {
            side.pd.device().open_xrc_domain(std::io::stdin()).map(kept)
        }),
    ];
    let before = Usage::now()?.descriptors;
    let mut refusals = sweep(|spare| {
        let (hoard, opened) = (hoard(spare), Side::open(Memory::Private));
        drop(hoard);
        match opened {
            Ok(mut side) => check_works(&mut side).map(|()| true),
            Err(error) => check_refusal(&error, NO_DESCRIPTORS).map(|()| false),
        }
    })
    .context("the device")?;
    for (name, memory, step) in STEPS {
        refusals += sweep(|spare| {
            let mut side = Side::open(memory)?;
            let (hoard, made) = (hoard(spare), step(&side));
            drop(hoard);
            let is_made = made.is_ok();
            match made {
                Ok(proof) => proof(&mut side)?,
                Err(error) => check_refusal(&error, NO_DESCRIPTORS)?,
            }
            check_works(&mut side).map(|()| is_made)
        })
        .context(name)?;
    }
    try_wait_until(Usage::now, |now| now.descriptors == before).context("descriptors are left")?;
    Ok(format!("{refusals} refusals in {} steps, all clear, none harmful", STEPS.len() + 1))
}

/// Runs `work` while the address space may grow by only `spare` bytes.
fn squeezed<T>(spare: u64, work: impl FnOnce() -> T) -> Result<T> {
    // Rust aborts when a small allocation fails, so the heap is left with a hole for those.
    let mut ballast: Vec<_> = (0..256).map(|_| black_box(vec![1_u8; 16 << 10])).collect();
    let _last = ballast.pop();
    drop(ballast);
    usage::limit(Resource::As, Some(usage::status("VmSize")? + spare))?;
    let outcome = work();
    usage::limit(Resource::As, None)?;
    Ok(outcome)
}

/// Leaves room for the device's tables, but not for its threads' stacks.
fn refuse_thread() -> Result<()> {
    let side = Side::open(Memory::Private)?;
    let tables: u64 = usage::mappings("memfd:anyverbs")?.iter().map(|it| it.end - it.start).sum();
    drop(side);
    // This takes one of the two stacks that the C library has kept.
    let (_keeper, end) = mpsc::channel::<()>();
    thread::spawn(move || end.recv());
    let opened = squeezed(tables + MIB, || Side::open(Memory::Private))?;
    check_refusal(&opened.err().context("the thread needs no stack")?, &["memory for its thread"])
}

pub(crate) fn of_memory(_: Plan) -> Result<String> {
    const STEPS: [Step; 5] = [
        ("a connection", Memory::Private, connect),
        ("a buffer", Memory::Library, |side| side.pd.alloc(64 << 20).map(kept)),
        ("the largest completion queue", Memory::Private, |side| {
            side.pd.device().create_cq(side.pd.device().limits().max_cqe).map(kept)
        }),
        ("a shared receive queue", Memory::Private, |side| {
            side.pd.srq_builder::<Rc>(16_384).max_sge(32).build().map(kept)
        }),
        ("a queue pair", Memory::Private, |side| {
            side.builder().max_send_wr(8192).max_inline_data(1024).build().map(kept)
        }),
    ];
    refuse_thread()?;
    let spare = |step: usize| (1.3_f64.powi(step as i32) * MIB as f64 / 4.0) as u64;
    let mut refusals = sweep(|step| match squeezed(spare(step), || Side::open(Memory::Private))? {
        Ok(mut side) => check_works(&mut side).map(|()| true),
        Err(error) => check_refusal(&error, NO_MEMORY).map(|()| false),
    })
    .context("the device")?;
    for (name, memory, make) in STEPS {
        let mut side = Side::open(memory)?;
        refusals += sweep(|step| {
            let made = squeezed(spare(step), || make(&side))?;
            let is_made = made.is_ok();
            match made {
                Ok(proof) => proof(&mut side)?,
                Err(error) => check_refusal(&error, NO_MEMORY)?,
            }
            check_works(&mut side).map(|()| is_made)
        })
        .context(name)?;
    }
    Ok(format!("{refusals} refusals in {} steps, all clear, none harmful", STEPS.len() + 1))
}

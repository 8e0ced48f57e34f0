//! Connects two programs by address, and checks a SEND, a WRITE and a READ between them.
//!
//! ```text
//! connect listen 10.0.0.1:7471     # on one host
//! connect dial 10.0.0.1:7471       # on the other
//! ```
#![forbid(unsafe_code)]

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

use anyverbs::{
    Access, Buffer, CompletionQueue, ConnectOptions, Device, RemoteMemory, SendRequest,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Many packets, and a short one at the end.
const LEN: usize = 100_003;
const TIMEOUT: Duration = Duration::from_secs(60);

// Each operation moves bytes of its own.
const SENT: u8 = 1;
const WRITTEN: u8 = 2;
const READ: u8 = 3;

fn pattern(seed: u8) -> Vec<u8> {
    (0..LEN).map(|at| (at % 251) as u8 ^ seed).collect()
}

fn check(bytes: &[u8], seed: u8, operation: &str) -> Result {
    if bytes == pattern(seed) { Ok(()) } else { Err(format!("the {operation} is wrong").into()) }
}

fn next_buffer(cq: &mut CompletionQueue) -> Result<Buffer> {
    Ok(cq.wait_timeout(TIMEOUT)?.ok_or("the peer has gone quiet")?.into_buffer()?)
}

/// Offers memory to one peer, and checks what that has done with it.
fn listen(device: &Device, address: &str) -> Result {
    let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(32)?);
    let memory = pd.alloc(2 * LEN)?.expose(Access::READ | Access::WRITE)?;
    memory.write_at(LEN, &pattern(READ));
    let mut qp = pd.create_qp(&cq)?;
    qp.post_recv(pd.alloc(LEN)?)?;

    let listener = device.listen(address)?;
    println!("listening on {}", listener.local_addr());
    let request = listener.next_request(Duration::MAX)?.ok_or("nobody came")?;
    let peer = request.peer_addr();
    let options = ConnectOptions::new().private_data(&memory.remote().to_bytes());
    let qp = request.accept_with(qp, &options)?;

    check(&next_buffer(&mut cq)?, SENT, "SEND")?;
    qp.wait_disconnected(TIMEOUT)?;
    check(&memory.revoke()?[..LEN], WRITTEN, "WRITE")?;
    println!("checked a SEND and a WRITE from {peer}");
    Ok(())
}

fn dial(device: &Device, address: &str) -> Result {
    let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(32)?);
    let mut qp = pd.create_qp(&cq)?.connect_to(address)?;
    let remote = RemoteMemory::read_from(qp.private_data())?;

    qp.post_send(SendRequest::write(pd.register(pattern(WRITTEN))?, remote))?;
    let buffer = next_buffer(&mut cq)?;
    qp.post_send(SendRequest::read(buffer, remote.slice(LEN..)?))?;
    check(&next_buffer(&mut cq)?, READ, "READ")?;
    qp.post_send(SendRequest::send(pd.register(pattern(SENT))?))?;
    next_buffer(&mut cq)?;
    println!("checked a READ from {address}");
    Ok(())
}

fn run() -> Result {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    match arguments.iter().map(|it| it.to_str()).collect::<Vec<_>>()[..] {
        [Some("listen"), Some(address)] => listen(&Device::open_best()?, address),
        [Some("dial"), Some(address)] => dial(&Device::open_best()?, address),
        _ => Err("usage: connect listen ADDR, or connect dial ADDR".into()),
    }
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("connect: {error}");
    ExitCode::FAILURE
}

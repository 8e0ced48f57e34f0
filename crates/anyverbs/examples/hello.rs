//! The shortest send and receive: two queue pairs in one process, on the best device.
#![forbid(unsafe_code)]

use anyverbs::{Device, SendRequest};

fn main() -> anyverbs::Result<()> {
    let device = Device::open_best()?;
    let pd = device.alloc_pd()?;
    let (mut our_cq, mut their_cq) = (device.create_cq(16)?, device.create_cq(16)?);
    let (ours, theirs) = (pd.create_qp(&our_cq)?, pd.create_qp(&their_cq)?);

    let (our_endpoint, their_endpoint) = (ours.endpoint(), theirs.endpoint());
    let mut ours = ours.connect(&their_endpoint)?;
    let mut theirs = theirs.connect(&our_endpoint)?;

    theirs.post_recv(pd.alloc(4096)?)?;
    ours.post_send(SendRequest::send(b"hello"))?;
    our_cq.wait()?.result()?;
    let message = their_cq.wait()?.into_buffer()?;

    println!("received {:?} on {}", String::from_utf8_lossy(&message), device.name());
    Ok(())
}

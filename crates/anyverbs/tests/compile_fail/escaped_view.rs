//! A receive's bytes cannot be read once it can be reposted.
use anyverbs::*;

fn read_after_repost(cq: &mut CompletionQueue, qp: &mut QueuePair) -> Result<u8> {
    let mut batch = cq.poll_batch()?;
    let completion = batch.next().unwrap();
    let bytes = completion.bytes()?;
    drop(batch);
    qp.repost_recvs()?;
    Ok(bytes[0])
}

fn main() {}

//! Posting, exposing and revoking each take the memory away.
use anyverbs::*;

fn write_while_sending(qp: &mut QueuePair, mut buffer: Buffer) {
    qp.post_send(SendRequest::send(buffer)).unwrap();
    buffer[0] = 1;
}

fn read_while_receiving(qp: &mut QueuePair, buffer: Buffer) -> u8 {
    qp.post_recv(buffer).unwrap();
    buffer[0]
}

fn read_while_exposed(buffer: Buffer) -> u8 {
    let _exposed = buffer.expose(Access::WRITE);
    buffer[0]
}

fn write_after_revoking(exposed: ExposedBuffer) {
    let _buffer = exposed.revoke();
    exposed.write_at(0, &[1]);
}

fn main() {}

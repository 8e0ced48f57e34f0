//! The device writes only to memory that the request owns.
use anyverbs::*;

fn receive_into_shared(shared: SharedBuffer) -> RecvRequest {
    RecvRequest::new(shared)
}

fn read_into_borrowed(bytes: &mut [u8], remote: RemoteMemory) -> SendRequest<'_> {
    SendRequest::read(bytes, remote)
}

fn main() {}

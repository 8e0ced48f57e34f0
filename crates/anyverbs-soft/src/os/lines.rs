//! Reading a file of `/proc` line by line, without allocating.

use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use rustix::io::{self, Errno};

/// How much of a line is kept.
const KEPT: usize = 96;

/// Calls `each` on the start of every whole line, until it gives a value.
pub(super) fn for_each<T>(
    file: &OwnedFd,
    mut each: impl FnMut(&[u8]) -> ControlFlow<T>,
) -> Result<Option<T>, Errno> {
    let (mut buffer, mut line, mut len) = ([0; 4096], [0; KEPT], 0);
    while let count @ 1.. = io::retry_on_intr(|| io::read(file, &mut buffer[..]))? {
        for piece in buffer[..count].split_inclusive(|&byte| byte == b'\n') {
            let kept = piece.len().min(KEPT - len);
            line[len..][..kept].copy_from_slice(&piece[..kept]);
            len += kept;
            if piece.ends_with(b"\n")
                && let ControlFlow::Break(value) = each(&line[..std::mem::take(&mut len)])
            {
                return Ok(Some(value));
            }
        }
    }
    Ok(None)
}

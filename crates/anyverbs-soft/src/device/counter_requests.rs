//! Asking the user's running processes to publish their port counters, and answering that.
//!
//! So a reader gets current figures, and an idle process need not wake to publish them.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketAddrUnix, SocketType};

use super::Device;
use crate::extensions::PortCounter;
use crate::host::Listening;
use crate::host::handshake::{RANGES, close_on_fork_socket, socket};
use crate::host::names::{self, Names};
use crate::nic::counters;
use crate::os::fd;

/// A stopped process does not answer, and its figures are then the earlier ones.
const TIMEOUT: Duration = Duration::from_millis(500);

fn name(range: u32) -> String {
    format!("counters/{range}")
}

/// Answers until the result is dropped. Gives nothing if the counters are not kept, or the socket
/// cannot be had.
pub(super) fn listen(device: &Arc<Device>) -> Option<Listening> {
    let name = counters::are_kept().then(|| name(device.host.range))?;
    let socket = Arc::new(names::bind(SocketType::DGRAM, close_on_fork_socket, name).ok()?);
    let (owner, own) = (Arc::downgrade(device), Arc::clone(&socket));
    let answer = move || {
        let reader = net::recvfrom(&**own, &mut [0; 1], RecvFlags::DONTWAIT);
        if let (Ok((.., Some(reader))), Some(device)) = (reader, owner.upgrade()) {
            device.publish_counters();
            let _ = net::sendto(&**own, &[0], SendFlags::DONTWAIT, &reader);
        }
    };
    device.host.service.listen(socket.as_fd(), answer).ok()
}

/// Returns once all have answered, or have been waited for long enough.
fn ask_all() -> Result<(), Errno> {
    let (socket, names) = (socket(SocketType::DGRAM)?, Names::current(SocketType::DGRAM)?);
    net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
    let (deadline, mut awaited) = (Instant::now() + TIMEOUT, 0);
    let await_one = || {
        let _ =
            fd::poll(&socket, PollFlags::IN, deadline.saturating_duration_since(Instant::now()));
        net::recv(&socket, &mut [0; 1], RecvFlags::DONTWAIT).is_ok()
    };
    for to in (1..=RANGES).filter_map(|range| names.find(&names::own(name(range))).ok()) {
        awaited += u32::from(net::sendto(&socket, &[0], SendFlags::DONTWAIT, &to).is_ok());
        // A socket queues only ten datagrams by default.
        if awaited >= 8 && await_one() {
            awaited -= 1;
        }
    }
    while awaited > 0 && await_one() {
        awaited -= 1;
    }
    Ok(())
}

/// The present value of a counter, over all of the user's processes that keep them.
pub fn read_port_counter(host_port: u8, counter: PortCounter) -> u64 {
    let _ = ask_all();
    counters::read(host_port, counter)
}

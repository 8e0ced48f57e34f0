//! Sharing one UDP port among a user's processes, any of which may die or stop at any moment.
//!
//! The sockets form a `SO_REUSEPORT` group, in which a BPF program picks each packet's socket by
//! *index*. The kernel appends a new socket, and moves the last one into the hole that a close
//! leaves. It tells nobody, so each member finds its own index, claims it in public, and attaches
//! a program made from all claims. No member depends on another to act.
//!
//! | Module | Job |
//! |---|---|
//! | `program` | The BPF program |
//! | `register` | Who is a member, and which index each claims |
//! | `watch` | Hearing that a member has come or gone |
//! | `probe` | Finding our own index |
//! | `table` | Keeping the attached program in step with the claims |
//! | `member` | When to do which |
//! | `turn` | Joining one at a time |

mod member;
mod probe;
mod program;
mod register;
mod table;
#[cfg(test)]
mod tests;
mod turn;
mod watch;

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use member::Member;
use probe::Prober;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType,
};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::host::handshake::SOCKET_FLAGS;
use crate::os::unpoisoned;

/// A socket that gets the packets for one range of queue pair numbers, on a shared port.
pub(crate) struct Steering {
    prober: Prober,
    member: Mutex<Member>,
    is_suspicious: AtomicBool,
    /// Holds `bell`, `timer` and the member's connections.
    news: Arc<OwnedFd>,
    bell: OwnedFd,
    timer: OwnedFd,
    /// Filled on drop, and closed last.
    parcel: Option<OwnedFd>,
}

impl Steering {
    /// Binds `socket`, which must not block, and has the packets for `range` steered to it.
    ///
    /// Fails with `ADDRINUSE` if the port is someone else's.
    pub(crate) fn bind(socket: OwnedFd, local: SocketAddr, range: u32) -> Result<Self, Errno> {
        net::sockopt::set_socket_reuseport(&socket, true)?;
        let news = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        for fd in [&bell, &timer] {
            epoll::add(&news, fd, watch::NOT_A_CONNECTION, epoll::EventFlags::IN)?;
        }
        let topic = format!("udp/{local}");
        let turn = turn::wait(&topic)?;
        let steering = Self {
            prober: Prober::new(socket, local),
            member: Member::new(&topic, range, Arc::clone(&news))?.into(),
            is_suspicious: false.into(),
            news,
            bell,
            timer,
            parcel: None,
        };
        unpoisoned(steering.member.lock()).join(&steering.prober, turn)?;
        steering.tend();
        Ok(steering)
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.prober.socket()
    }

    /// Readable while [`Self::tend`] has something to do.
    pub(crate) fn news(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }

    /// Follows changes in the group. It waits for nobody.
    pub(crate) fn tend(&self) {
        let mut member = unpoisoned(self.member.lock());
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let due = member.tend(&self.prober, &self.is_suspicious);
        // Setting the timer also silences it, and zero turns it off.
        let pause = due.map_or(Duration::ZERO, |due| {
            due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1))
        });
        let it_value = Timespec::try_from(pause).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
    }

    /// Takes a datagram that is not a packet, and returns whether it is some member's probe.
    pub(crate) fn hears(&self, datagram: &[u8]) -> bool {
        if self.prober.hear(datagram) {
            self.ring();
        }
        probe::is_probe(datagram)
    }

    /// Reports a packet for another range. Most calls cost one load.
    pub(crate) fn suspect(&self) {
        if !self.is_suspicious.load(Ordering::Relaxed)
            && !self.is_suspicious.swap(true, Ordering::Relaxed)
        {
            self.ring();
        }
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }
}

impl Drop for Steering {
    /// A process that was stopped between closing its socket and closing its names would have
    /// moved another's socket unannounced. So they all end in one system call.
    fn drop(&mut self) {
        let member = unpoisoned(self.member.get_mut());
        let fds: Vec<_> = member.names().chain([self.prober.socket()]).collect();
        self.parcel = wrap(&fds).ok();
    }
}

/// A descriptor that keeps `fds` open until it is closed.
fn wrap(fds: &[BorrowedFd]) -> Result<OwnedFd, Errno> {
    let (sender, parcel) =
        net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, SOCKET_FLAGS, None)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(5))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    net::sendmsg(sender, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(parcel)
}

//! Abstract socket names that another user cannot take from us.
//!
//! Anyone may bind any abstract name. Where another user has ours, we bind an *alias*: the name, a
//! `~` and a number that nobody can guess. A process with an alias holds the one of the
//! [`NetnsLocks`] that has its user's number, which tells the others to list the sockets with
//! `sock_diag`. While nobody holds the lock, testing it is the only cost.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketType};
use rustix::process::geteuid;

use super::handshake::{identify, socket};
use crate::os::fork::PerProcess;
use crate::os::{self, NetnsLocks, sock_diag, unpoisoned};

const PREFIX: &str = "anyverbs/";

/// A name that only this user's processes look for.
pub(crate) fn own(name: impl Display) -> String {
    shared(format_args!("{}/{name}", geteuid().as_raw()))
}

/// A name for which all users compete.
pub(super) fn shared(name: impl Display) -> String {
    format!("{PREFIX}{name}")
}

fn address(name: &str) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

/// What ends the names of sockets of `kind`. On Linux each type of socket has names of its own, but
/// under gVisor a listener could not have the name of a datagram socket.
fn suffix(kind: SocketType) -> Result<&'static str, Errno> {
    static ARE_NAMES_SHARED: PerProcess<OnceLock<bool>> = PerProcess::new();
    let known = ARE_NAMES_SHARED.get();
    if known.get().is_none() {
        let trial = address(&own(format_args!("trial/{:x}", os::random())))?;
        let (first, second) = (socket(SocketType::DGRAM)?, socket(SocketType::SEQPACKET)?);
        net::bind(&first, &trial)?;
        let _ = known.set(net::bind(&second, &trial) == Err(Errno::ADDRINUSE));
    }
    Ok(if known.get() == Some(&true) && kind == SocketType::SEQPACKET { "/listener" } else { "" })
}

fn alias_lock() -> i64 {
    geteuid().as_raw().into()
}

/// The lock is held for the rest of the process's life.
fn hold_alias_lock() -> Result<(), Errno> {
    static HELD: PerProcess<Mutex<HashMap<u64, NetnsLocks>>> = PerProcess::new();
    let locks = NetnsLocks::open()?;
    unpoisoned(HELD.get().lock()).entry(locks.namespace()?).or_insert(locks).acquire(alias_lock())
}

#[derive(Default)]
struct Holders {
    /// Whether another user has the name itself.
    is_squatted: bool,
    /// What this user has bound: the name, or aliases of it.
    ours: Vec<String>,
}

/// What is known of the names of one type of socket. Any other name is assumed to be this user's.
#[derive(Default)]
pub(crate) struct Names(HashMap<String, Holders>);

impl Names {
    /// Finds every socket of this user.
    pub(crate) fn current(kind: SocketType) -> Result<Self, Errno> {
        match NetnsLocks::open().and_then(|locks| locks.is_held(alias_lock())) {
            Ok(true) => Self::checked(kind),
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno),
            _ => Ok(Self::default()),
        }
    }

    /// Also recognizes other users' sockets, if the kernel names their owners.
    pub(crate) fn checked(kind: SocketType) -> Result<Self, Errno> {
        let (mut names, uid) = (Self::default(), geteuid().as_raw());
        let taken = sock_diag::for_each_holder(|holder| {
            let (name, is_ours) = (holder.name, holder.uid == uid);
            let plain = name.split_once('~').map_or(name, |(plain, _)| plain);
            if holder.kind == kind && name.starts_with(PREFIX) && (is_ours || plain == name) {
                let holders = names.0.entry(plain.into()).or_default();
                holders.is_squatted |= !is_ours;
                holders.ours.extend(is_ours.then(|| name.into()));
            }
        });
        match taken {
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno),
            _ => Ok(names),
        }
    }

    /// Where this user's socket of that name is, if there can be one.
    pub(crate) fn find(&self, name: &str) -> Result<SocketAddrUnix, Errno> {
        match self.0.get(name) {
            Some(holders) => address(holders.ours.first().ok_or(Errno::CONNREFUSED)?),
            None => address(name),
        }
    }

    /// Whether this user has `name` in any other way than `bound`.
    fn has_duplicate(&self, name: &str, bound: &str) -> bool {
        self.0.get(name).is_some_and(|holders| holders.ours.iter().any(|ours| ours != bound))
    }

    fn needs_alias(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|holders| holders.is_squatted && holders.ours.is_empty())
    }
}

/// Binds a socket from `open` to the first of `choices` whose `name` is free, or else to the first
/// that only another user has. Fails with `ADDRINUSE` if this user has them all.
///
/// It looks for a duplicate after binding, so that two processes cannot both win a race.
pub(crate) fn bind_first<T: Copy, S: Borrow<OwnedFd>>(
    kind: SocketType,
    open: impl Fn(SocketType) -> Result<S, Errno>,
    choices: impl Iterator<Item = T> + Clone,
    name: impl Fn(T) -> String,
) -> Result<(T, S), Errno> {
    let suffix = suffix(kind)?;
    let mut socket = open(kind)?;
    let mut is_won = |name: &str, bound: &str| {
        match net::bind(socket.borrow(), &address(bound)?) {
            Err(Errno::ADDRINUSE) => return Ok::<_, Errno>(false),
            outcome => outcome?,
        }
        let has_duplicate = Names::current(kind)?.has_duplicate(name, bound);
        if has_duplicate {
            socket = open(kind)?;
        }
        Ok(!has_duplicate)
    };
    let mut named = choices.map(|choice| (choice, name(choice) + suffix));
    for (choice, name) in named.clone() {
        if is_won(&name, &name)? {
            return Ok((choice, socket));
        }
    }
    let names = Names::checked(kind)?;
    while let Some((choice, name)) = named.find(|(_, name)| names.needs_alias(name)) {
        hold_alias_lock()
            .map_err(|errno| if errno == Errno::NOENT { Errno::ADDRINUSE } else { errno })?;
        if is_won(&name, &format!("{name}~{:x}", os::random()))? {
            return Ok((choice, socket));
        }
    }
    Err(Errno::ADDRINUSE)
}

/// The same for one name of this user's own.
pub(crate) fn bind<S: Borrow<OwnedFd>>(
    kind: SocketType,
    open: impl Fn(SocketType) -> Result<S, Errno>,
    name: impl Display,
) -> Result<S, Errno> {
    bind_first(kind, open, [&name].into_iter(), own).map(|(_, socket)| socket)
}

/// Connects a socket from `open` to this user's listener. Fails with `CONNREFUSED` if there is
/// none.
pub(crate) fn connect<S: Borrow<OwnedFd>>(
    open: impl Fn(SocketType) -> Result<S, Errno>,
    name: &str,
) -> Result<S, Errno> {
    const KIND: SocketType = SocketType::SEQPACKET;
    let name = &format!("{name}{}", suffix(KIND)?);
    let attempt = |address| {
        let socket = open(KIND)?;
        net::connect(socket.borrow(), &address)?;
        identify(socket.borrow()).map_err(|_| Errno::CONNREFUSED)?;
        Ok(socket)
    };
    let (errno, names) = match attempt(address(name)?) {
        Err(errno @ Errno::CONNREFUSED) => (errno, Names::current(KIND)?),
        // A listener whose queue is full does not say whose it is.
        Err(errno @ Errno::AGAIN) => (errno, Names::checked(KIND)?),
        outcome => return outcome,
    };
    if names.0.contains_key(name) { attempt(names.find(name)?) } else { Err(errno) }
}

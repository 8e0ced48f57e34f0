//! Another user's process connects to our sockets, and takes their names before we can.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use anyverbs::marker::Ud;
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, TIMEOUT};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Resource;

use crate::Plan;
use crate::role::Role;
use crate::side::{Side, long_timeouts};
use crate::usage;

const NOBODY: u32 = 65534;
const LISTENER: &str = "127.0.0.1:7471";
const RANGES: u32 = 1022;

/// The names of `soft0`'s sockets in this network namespace.
fn names() -> Result<BTreeSet<String>> {
    let table = fs::read_to_string("/proc/net/unix")?;
    let names = table.lines().filter_map(|row| Some(row.split_once(" @")?.1));
    Ok(names.filter(|name| name.starts_with("anyverbs/")).map(String::from).collect())
}

fn unix_socket(kind: SocketType, flags: SocketFlags) -> Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
}

/// Asks every range's listener for its memory in every layout version. Says how many answers came,
/// and how many of them were grants.
pub(crate) const PROBER: Role = Role("prober", |socket| {
    let [hello, request, grant] = [1, 2, 3].map(u16::to_ne_bytes);
    let (mut answers, mut grants) = (0, 0);
    for name in names()?.iter().filter(|name| name.starts_with("anyverbs/range/")) {
        for version in 0..32_u32 {
            let socket = unix_socket(SocketType::SEQPACKET, SocketFlags::empty())?;
            net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
            for kind in [hello, request] {
                let message = [&version.to_ne_bytes()[..], &kind, &[0; 26]].concat();
                let _ = net::send(&socket, &message, net::SendFlags::NOSIGNAL);
            }
            let mut answer = [0; 64];
            let mut read = || rustix::io::read(&socket, &mut answer);
            // The first may report that the other end closed with a message unread.
            answers += u64::from(read().or_else(|_| read())? > 0);
            grants += u64::from(answer[4..6] == grant);
        }
    }
    socket.send(answers)?;
    socket.send(grants)
});

/// Takes each name that it is sent, for both types of socket. An empty line asks how many it has.
pub(crate) const SQUATTER: Role = Role("squatter", |socket| {
    usage::limit(Resource::Nofile, None)?;
    let (mut rng, mut held, mut count) = (fastrand::Rng::with_seed(socket.recv()?), Vec::new(), 0);
    for name in BufReader::new(socket).lines() {
        let name = name?;
        if name.is_empty() {
            socket.send(count)?;
            continue;
        }
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        let open = |kind| unix_socket(kind, SocketFlags::NONBLOCK);
        let (datagrams, listener) = (open(SocketType::DGRAM)?, open(SocketType::SEQPACKET)?);
        net::bind(&datagrams, &address)?;
        net::bind(&listener, &address).with_context(|| name.clone())?;
        // It refuses callers, takes them, or has its queue full.
        if let manner @ 1.. = rng.u8(..3) {
            net::listen(&listener, if manner == 1 { 4096 } else { 0 })?;
            net::connect(open(SocketType::SEQPACKET)?, &address)?;
        }
        held.extend([datagrams, listener]);
        count += 1;
    }
    Ok(())
});

fn squat(squatter: &Child, names: impl IntoIterator<Item = String>) -> Result<u64> {
    let text: String = names.into_iter().map(|name| name + "\n").collect();
    squatter.socket.send_bytes((text + "\n").as_bytes())?;
    squatter.socket.recv()
}

/// One of two processes that use everything which has a name.
struct Party<'a> {
    socket: &'a UnixStream,
    side: Side,
    /// Ours and the other's.
    ranges: [u64; 2],
    listener: Option<Listener>,
}

impl<'a> Party<'a> {
    fn open(socket: &'a UnixStream) -> Result<Self> {
        let side = Side::open(Memory::Private)?;
        let range = u64::from(side.builder().build()?.qp_num() / side.pd.device().limits().max_qp);
        socket.send(range)?;
        let ranges = [range, socket.recv()?];
        ensure!(ranges[0] != ranges[1], "two processes have the same queue pair numbers");
        Ok(Self { socket, side, ranges, listener: None })
    }

    /// Connects through the connection manager.
    fn connect(&mut self) -> Result<QueuePair> {
        self.socket.barrier()?;
        let qp = self.side.builder().build()?;
        let qp = match &self.listener {
            Some(listener) => listener
                .next_request(TIMEOUT)?
                .context("nobody came")?
                .accept_with(qp, &long_timeouts())?,
            None => {
                let rival = self.side.pd.device().listen(LISTENER).map_err(|error| error.kind());
                ensure!(rival.err() == Some(ErrorKind::AddressInUse), "two have the same port");
                qp.connect_to_with(LISTENER, &long_timeouts())?
            }
        };
        swap(&mut self.side, qp)
    }

    /// Returns what keeps the names taken.
    fn use_all(&mut self) -> Result<impl Sized + use<>> {
        let connection = self.connect()?;
        let domain = self.side.pd.device().open_xrc_domain(File::open("/proc/self/exe")?)?;

        let group = Address::multicast(Ipv4Addr::new(239, 128, 0, 1));
        let mut member = self.side.pd.qp_builder_for::<Ud>(&self.side.cq).build()?;
        member.attach_multicast(&group)?;
        member.post_recv(self.side.buffer(8)?)?;
        self.socket.barrier()?;
        if self.listener.is_some() {
            let to_group = self.side.pd.create_ah(&group)?;
            member.post_send(SendRequest::send_to(b"everyone", &to_group))?;
            self.side.check_exchange(b"everyone")?;
        } else {
            ensure!(self.side.next()?.into_buffer()?[..] == *b"everyone", "the datagram is wrong");
        }

        let mut udp = Side::open(Memory::Udp)?;
        let qp = udp.builder().build()?.connect_via_with(self.socket, &long_timeouts())?;
        let packets = swap(&mut udp, qp)?;
        self.socket.barrier()?;
        Ok((connection, domain, member, packets))
    }
}

fn swap(side: &mut Side, mut qp: QueuePair) -> Result<QueuePair> {
    qp.post_recv(side.buffer(8)?)?;
    qp.post_send(SendRequest::send(b"greeting"))?;
    side.check_exchange(b"greeting").map(|()| qp)
}

pub(crate) const CLIENT: Role = Role("client", |socket| {
    let mut party = Party::open(socket)?;
    let _held = (party.use_all()?, party.connect()?);
    socket.barrier()
});

/// Calls `opened` once both have their ranges, and `busy` while all is in use.
fn session<T>(
    opened: impl FnOnce([u64; 2]) -> Result<()>,
    busy: impl FnOnce() -> Result<T>,
) -> Result<([u64; 2], T)> {
    let client = CLIENT.spawn(&[])?;
    let mut party = Party::open(&client.socket)?;
    opened(party.ranges)?;
    party.listener = Some(party.side.pd.device().listen(LISTENER)?);
    let (_held, found, _again) = (party.use_all()?, busy()?, party.connect()?);
    client.socket.barrier()?;
    let ranges = party.ranges;
    drop(party);
    client.join().map(|()| (ranges, found))
}

/// The names that a session with `ranges` would use, given those of one with `earlier`.
fn foresee(seen: &BTreeSet<String>, earlier: [u64; 2], ranges: [u64; 2]) -> BTreeSet<String> {
    let mut foreseen = BTreeSet::new();
    for name in seen.iter().filter(|name| !name.starts_with("anyverbs/range/")) {
        for range in ranges.map(|range| range.to_string()) {
            let is_range = |part: &str| part.parse().is_ok_and(|number| earlier.contains(&number));
            let mut parts: Vec<_> =
                name.split('/').map(|part| if is_range(part) { &range } else { part }).collect();
            foreseen.extend([name.clone(), parts.join("/")]);
            // Locks are held too briefly to be seen, and the wildcard conflicts with a listener.
            parts.pop();
            foreseen.extend(["0", "turn", "0.0.0.0"].map(|last| parts.join("/") + "/" + last));
        }
    }
    foreseen
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let spawn = |role: Role, arguments: &[u64]| role.spawn_as(Some(NOBODY), arguments);
    let Some(Ok(squatter)) = plan.is_isolated.then(|| spawn(SQUATTER, &[plan.seed])) else {
        return Ok("skipped: only root can be two users in a network namespace".into());
    };
    let (earlier, seen) = session(
        |_| Ok(()),
        || {
            ensure!(spawn(PROBER, &[])?.socket.recv()? == 0, "a stranger got an answer");
            let [_, grants] = PROBER.spawn(&[])?.socket.recv_array()?;
            ensure!(grants == 2, "the same requests got our own user {grants} grants");
            names()
        },
    )?;
    ensure!(!seen.iter().any(|name| name.contains('~')), "there are aliases without need");

    // Our own user's names are never passed over, as a number would then mean two queue pairs.
    let ranges = (1..=RANGES).map(|range| format!("anyverbs/range/{range}"));
    let own = SQUATTER.spawn(&[plan.seed])?;
    squat(&own, ranges.clone())?;
    let error = Side::open(Memory::Private).err().context("there is a range too many")?;
    ensure!(error.to_string().contains(&format!("{RANGES} processes")), "{error}");
    drop(own);

    squat(&squatter, ranges)?;
    let mut taken = 0;
    let (_, aliases) = session(
        |ranges| squat(&squatter, foresee(&seen, earlier, ranges)).map(|count| taken = count),
        || {
            let aliases = names()?.iter().filter(|name| name.contains('~')).count();
            // What we hold must stay ours alone, and be found, when the names come free.
            squatter.socket.shutdown(Shutdown::Write)?;
            ensure!(squatter.socket.recv().is_err(), "the squatter stays");

            Ok(aliases)
        },
    )
    .context("among squatted names")?;
    Ok(format!(
        "no answer to another user; with {taken} names taken, connections, listeners, multicast, \
         XRC domains and UDP work through {aliases} aliases"
    ))
}

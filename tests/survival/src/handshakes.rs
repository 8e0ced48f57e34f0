//! Clients go away at each stage of connecting. The server must keep nothing of them, and go on
//! serving others, which may draw the same numbers.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, TIMEOUT, try_wait_until};
use fastrand::Rng;
use rustix::process::Signal;

use crate::Plan;
use crate::role::Role;
use crate::side::{Side, long_timeouts};
use crate::usage::{self, Usage};

const GREETING: &[u8] = b"hello";

/// Connects to an endpoint, or to the port that it hears, and trades a message.
pub(crate) const CALLER: Role = Role("caller", |socket| {
    let mut side = Side::open(Memory::Library)?;
    let mut qp = side.builder().build()?;
    qp.post_recv(side.buffer(GREETING.len())?)?;
    socket.send_bytes(&qp.endpoint().to_bytes())?;
    let mut qp = match u16::try_from(socket.recv()?)? {
        0 => qp.connect_with(&Endpoint::read_from(socket)?, &long_timeouts())?,
        port => qp.connect_to_with(("127.0.0.1", port), &long_timeouts())?,
    };
    qp.post_send(SendRequest::send(GREETING))?;
    side.check_exchange(GREETING)?;
    socket.recv().map(drop)
});

#[derive(Clone, Copy, Debug)]
enum Scenario {
    /// Stopped while the server connects, and killed so.
    NeverAnswers,
    /// The same, but it runs for a moment first, and so may answer.
    AnswersLate,
    /// It answers only after the server has destroyed its queue pair.
    AnswersNobody,
    /// Killed at any moment of its own connecting, which the server never joins.
    CallsInVain,
    /// Killed once its request has come to the listener, which then accepts it.
    LeavesItsRequest,
}

struct Server {
    side: Side,
    listener: Listener,
}

impl Server {
    fn admit(&self) -> Result<(Child, Endpoint, QueuePair<marker::Rc, marker::Pending>)> {
        let client = CALLER.spawn(&[])?;
        let theirs = Endpoint::read_from(&client.socket)?;
        Ok((client, theirs, self.side.builder().build()?))
    }

    fn invite(&self, client: &Child, ours: Option<Endpoint>) -> Result<()> {
        client.socket.send(if ours.is_some() {
            0
        } else {
            self.listener.local_addr().port().into()
        })?;
        ours.map_or(Ok(()), |ours| client.socket.send_bytes(&ours.to_bytes()))
    }

    /// Returns the client's queue pair number.
    fn abandon(&self, scenario: Scenario, moment: Duration) -> Result<u32> {
        let (client, theirs, qp) = self.admit()?;
        match scenario {
            Scenario::NeverAnswers | Scenario::AnswersLate | Scenario::AnswersNobody => {
                client.stop()?;
                let mut qp = Some(qp.connect_with(&theirs, &long_timeouts())?);
                qp.take_if(|_| matches!(scenario, Scenario::AnswersNobody));
                if !matches!(scenario, Scenario::NeverAnswers) {
                    client.signal(Signal::CONT)?;
                }
                thread::sleep(moment);
                drop(client);
            }
            Scenario::CallsInVain => {
                self.invite(&client, Some(qp.endpoint()))?;
                thread::sleep(moment);
                drop(client);
            }
            Scenario::LeavesItsRequest => {
                self.invite(&client, None)?;
                let request = self.listener.next_request(TIMEOUT)?.context("no request comes")?;
                drop(client);
                // Whether this fails depends on how soon the death is noticed.
                drop(request.accept(qp));
            }
        }
        Ok(theirs.qp_num)
    }

    /// Returns the client's queue pair number.
    fn serve(&mut self, by_address: bool) -> Result<u32> {
        let (client, theirs, mut qp) = self.admit()?;
        qp.post_recv(self.side.buffer(GREETING.len())?)?;
        self.invite(&client, (!by_address).then(|| qp.endpoint()))?;
        let mut qp = match by_address {
            true => self.listener.accept(qp)?,
            false => qp.connect_with(&theirs, &long_timeouts())?,
        };
        qp.post_send(SendRequest::send(GREETING))?;
        self.side.check_exchange(GREETING)?;
        client.socket.send(0)?;
        client.join()?;
        Ok(theirs.qp_num)
    }
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    use Scenario::*;
    let (trials, mut rng) = (if plan.is_quick { 10 } else { 300 }, Rng::with_seed(plan.seed));
    let side = Side::open(Memory::Library)?;
    let mut server = Server { listener: side.pd.device().listen("127.0.0.1:0")?, side };
    // A client's memory stays for as long as we have a descriptor or a mapping of its arena.
    let before = Usage::now()?;

    let fates = [NeverAnswers, AnswersLate, AnswersNobody, CallsInVain, LeavesItsRequest];
    let (mut abandoned, mut repeats) = (Vec::new(), 0);
    for (trial, scenario) in fates.into_iter().cycle().take(trials).enumerate() {
        let (moment, name) = (rng.u64(..4000), || format!("trial {trial}, {scenario:?}"));
        abandoned.push(server.abandon(scenario, Duration::from_micros(moment)).with_context(name)?);
        let healthy = server.serve(rng.bool()).context("a healthy client fails");
        repeats += usize::from(abandoned.contains(&healthy.with_context(name)?));
    }

    let is_clean = |(now, arenas): &(Usage, usize)| {
        now.descriptors <= before.descriptors && now.mappings <= before.mappings && *arenas == 1
    };
    try_wait_until(|| Ok((Usage::now()?, usage::arenas()?.len())), is_clean)
        .with_context(|| format!("the server began with {before:?}"))?;
    Ok(format!(
        "{trials} handshakes abandoned, no descriptor or mapping left; {trials} healthy clients \
         served, {repeats} of them with the number of a dead one"
    ))
}

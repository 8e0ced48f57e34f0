//! The device's part in a sequence: its objects, and the calls that each step makes.

use anyhow::{Result, ensure};
use anyverbs_sys::*;

use super::choose::Layout;
use super::step::{ConnAttrs, ENDS, MAX_SGE, Piece, Request, Setup, Step};
use crate::deadline::Deadline;
use crate::qp::{self, CONNECT_STATES, Qp, Refusal};
use crate::verbs::{Host, Memory, Object, Region};

/// No region has this key.
const BAD_KEY: u32 = 0x7ead_bee0;

/// What one side keeps from sequence to sequence.
pub(super) struct Base<'h> {
    pub(super) host: &'h Host,
    pub(super) memory: Memory,
    ah: Object<ibv_ah>,
    /// A connection of its own, and its completion queue.
    sweeper: (Qp<'h>, Object<ibv_cq>),
}

impl<'h> Base<'h> {
    pub(super) fn pair(hosts: &'h [Host; 2], from_library: bool) -> Result<[Self; 2]> {
        let new = |host: &'h Host| -> Result<Self> {
            let (cq, memory) =
                (host.create_cq(4)?, host.allocate(Layout::LARGEST.len, from_library)?);
            Ok(Self {
                host,
                memory,
                ah: host.create_ah()?,
                sweeper: (Qp::reliable(host, &cq, 4)?, cq),
            })
        };
        let bases = [new(&hosts[0])?, new(&hosts[1])?];
        let [a, b] = bases.each_ref().map(|base| &base.sweeper.0);
        a.connect(a.path_to(b))?;
        b.connect(b.path_to(a))?;
        Ok(bases)
    }

    /// Returns once the packets that this side has sent so far have arrived, by following them.
    pub(super) fn sweep(&self) -> Result<()> {
        let (qp, cq) = &self.sweeper;
        let request = qp::request(0, IBV_WR_RDMA_WRITE, (0, 0), [0; 2]);
        ensure!(qp.post_sends([(request, &[][..])]).is_ok(), "an empty WRITE is refused");
        let (deadline, room) = (Deadline::new(Deadline::LONG), &mut [ibv_wc::default()]);
        while cq.poll(room)?.is_empty() {
            ensure!(deadline.wait(), "an empty WRITE on another queue pair does not complete");
        }
        ensure!(room[0].status == IBV_WC_SUCCESS, "an empty WRITE on another queue pair failed");
        Ok(())
    }
}

/// The fields are in the order of their destruction.
pub(super) struct Subject<'a> {
    pub(super) qps: Vec<Qp<'a>>,
    srqs: Vec<Object<ibv_srq>>,
    /// Each side's, for sends and for receives.
    pub(super) cqs: [Vec<Object<ibv_cq>>; 2],
    regions: [Vec<Option<Region>>; 2],
    /// Each region's lkey and rkey, which outlast it.
    keys: [Vec<(u32, u32)>; 2],
    pub(super) bases: &'a [Base<'a>; 2],
    pub(super) cap: ibv_qp_cap,
    attrs: [ConnAttrs; ENDS / 2],
}

impl<'a> Subject<'a> {
    pub(super) fn new(bases: &'a [Base<'a>; 2], setup: &Setup) -> Result<Self> {
        let (qps, srqs, cqs, regions, keys, cap, attrs) = Default::default();
        let mut this = Self { qps, srqs, cqs, regions, keys, bases, cap, attrs };
        let mut shared_depth = None;
        for (side, Base { host, memory, .. }) in bases.iter().enumerate() {
            for _ in 0..if setup.has_one_cq { 1 } else { 2 } {
                this.cqs[side].push(host.create_cq(128)?);
            }
            if setup.has_srq {
                let (srq, depth) = host.create_srq(setup.depth, MAX_SGE)?;
                this.srqs.push(srq);
                shared_depth = Some(depth);
            }
            for region in &setup.regions {
                let memory = memory.part(region.bytes.start, region.bytes.len());
                let register = || host.register(region.domain, memory, region.access);
                let region = region.is_registered.then(register).transpose()?;
                this.keys[side]
                    .push(region.as_ref().map_or((BAD_KEY, BAD_KEY), |it| (it.lkey, it.rkey)));
                this.regions[side].push(region);
            }
        }
        for side in (0..ENDS).map(|end| end % 2) {
            let (depth, cqs) = (setup.depth, &this.cqs[side]);
            let init = ibv_qp_init_attr {
                send_cq: cqs[0].raw,
                recv_cq: cqs[cqs.len() - 1].raw,
                srq: this.srqs.get(side).map_or(std::ptr::null_mut(), |srq| srq.raw),
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: depth,
                    max_send_sge: MAX_SGE,
                    max_recv_sge: MAX_SGE,
                    max_inline_data: 64,
                },
                qp_type: setup.qp_type,
                ..Default::default()
            };
            this.qps.push(Qp::new(bases[side].host, init)?);
        }
        this.cap = this.qps[0].cap;
        this.cap.max_recv_wr = shared_depth.unwrap_or(this.cap.max_recv_wr);
        Ok(this)
    }

    /// Returns what the call returned.
    pub(super) fn take(&mut self, step: &Step) -> Result<Result<(), Refusal>> {
        Ok(match *step {
            Step::Connect { pair, attrs, steps } => {
                self.attrs[pair] = attrs;
                for qp in &self.qps[2 * pair..][..2] {
                    ensure!(qp.modify(IBV_QPS_RESET, None).is_ok(), "cannot reset a queue pair");
                }
                self.bases.iter().try_for_each(Base::sweep)?;
                (2 * pair..).zip(steps).try_for_each(|(end, steps)| {
                    let climb = |&to| self.qps[end].modify(to, Some(self.attributes(end)));
                    CONNECT_STATES[..steps].iter().try_for_each(climb)
                })
            }
            Step::Modify { end, to } => {
                let from = self.qps[end].state()?;
                let is_running = matches!(from, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE);
                let needs_none = is_running && to == IBV_QPS_RTS;
                self.qps[end].modify(to, (!needs_none).then(|| self.attributes(end)))
            }
            Step::Send { end, ref chain } => {
                let lists: Vec<_> = chain.iter().map(|it| self.list(end, &it.list)).collect();
                let requests = chain.iter().map(|request| self.request(end, request));
                self.qps[end].post_sends(requests.zip(lists.iter().map(Vec::as_slice)))
            }
            Step::Receive { end, ref chain } => {
                let lists: Vec<_> = chain.iter().map(|it| self.list(end, &it.list)).collect();
                let receives = chain.iter().map(|it| it.id).zip(lists.iter().map(Vec::as_slice));
                self.qps[end].post_receives(self.srqs.get(end % 2), receives)
            }
            Step::Deregister { side, region } => {
                self.regions[side][region] = None;
                Ok(())
            }
        })
    }

    fn attributes(&self, end: usize) -> ibv_qp_attr {
        let (attrs, usual) = (self.attrs[end / 2], self.qps[end].path_to(&self.qps[end ^ 1]));
        ibv_qp_attr {
            qp_access_flags: attrs.access,
            path_mtu: ibv_mtu(attrs.mtu),
            rq_psn: attrs.psn,
            sq_psn: attrs.psn,
            max_rd_atomic: attrs.fetches,
            max_dest_rd_atomic: attrs.fetches,
            rnr_retry: attrs.rnr_retry,
            timeout: if attrs.times_out { 4 } else { usual.timeout },
            // Soft-RoCE takes 7 for no limit.
            retry_cnt: if attrs.times_out { 2 } else { usual.retry_cnt },
            ..usual
        }
    }

    fn list(&self, end: usize, list: &[Piece]) -> Vec<ibv_sge> {
        let (memory, keys) = (self.bases[end % 2].memory, &self.keys[end % 2]);
        list.iter().map(|it| memory.part(it.at, it.len).sge(keys[it.region].0)).collect()
    }

    fn request(&self, end: usize, request: &Request) -> ibv_send_wr {
        let &Request { id, verb, to, target, operands, .. } = request;
        let address = self.bases[to % 2].memory.address() + target.at as u64;
        let target = (address, self.keys[to % 2][target.region].1);
        let mut wr = qp::request(id, verb.opcodes().0, target, operands);
        wr.send_flags = request.flags;
        if self.qps[end].qp_type == IBV_QPT_UD {
            wr.wr.ud.ah = self.bases[end % 2].ah.raw;
            (wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey) = (self.qps[to].number, request.qkey);
        }
        wr
    }
}

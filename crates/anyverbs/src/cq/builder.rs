//! Creating completion queues.

use std::sync::Arc;

use super::{CompletionChannel, CompletionQueue, CqId, Queues};
use crate::raw::{Channel, Cq};
use crate::{Api, Device, Error, ErrorKind, Result};

/// Describes a [`CompletionQueue`]. [`Device::cq_builder`] makes one.
#[derive(Debug)]
#[must_use]
pub struct CqBuilder<'a> {
    device: &'a Device,
    capacity: u32,
    channel: Option<&'a CompletionChannel>,
    vector: u32,
    timestamps: bool,
}

impl<'a> CqBuilder<'a> {
    pub(crate) fn new(device: &'a Device, capacity: u32) -> Self {
        Self { device, capacity, channel: None, vector: 0, timestamps: false }
    }

    /// Sends the queue's events to a shared channel. By default it has a channel of its own, which
    /// takes a file descriptor.
    pub fn channel(self, channel: &'a CompletionChannel) -> Self {
        Self { channel: Some(channel), ..self }
    }

    /// Chooses the interrupt vector for events. The default is 0.
    pub fn vector(self, vector: u32) -> Self {
        Self { vector, ..self }
    }

    /// Has the device note the time of each completion.
    pub fn timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Creates the queue.
    #[doc(alias("ibv_create_cq", "ibv_create_cq_ex"))]
    pub fn build(self) -> Result<CompletionQueue> {
        let Self { device, capacity, vector, timestamps, .. } = self;
        self.check()?;
        let channel = match self.channel {
            Some(shared) => Arc::clone(&shared.0),
            None => Arc::new(Channel::new(&device.0.context)?),
        };
        // It invents a completion once `ibv_next_poll` has reached the end.
        let singly = device.is_soft_roce();
        let id = CqId::unique();
        let api = if timestamps { Api::Extended } else { device.api() };
        let raw = api.choose(|extended| match extended {
            true => Cq::extended(&channel, id, capacity, vector, timestamps, singly),
            false => Cq::classic(&channel, id, capacity, vector),
        })?;
        Ok(CompletionQueue {
            queues: Queues::new(timestamps),
            raw: Arc::new(raw),
            registry: Arc::default(),
            device: device.clone(),
            id,
            owns_channel: self.channel.is_none(),
            fetched: Vec::new(),
            taken: 0,
        })
    }

    fn check(&self) -> Result<()> {
        let (device, limits) = (self.device, self.device.limits());
        let check = device.checker();
        check
            .within("cqe", self.capacity, 1..=limits.max_cqe.into())
            .and_then(|()| {
                check.at_most("comp_vector", self.vector, limits.comp_vectors.saturating_sub(1))
            })
            .map_err(|reason| Error::invalid(Cq::CREATE, reason))?;
        if self.channel.is_some_and(|channel| !Arc::ptr_eq(&channel.0.context, &device.0.context)) {
            return Err(Error::invalid(Cq::CREATE, "the channel is from another `Device`"));
        }
        let reason = match self.timestamps {
            true if !limits.timestamps => format!("{} has no completion timestamps", device.name()),
            true if device.0.api == Api::Classic => {
                "timestamps need the extended API, but the classic one is forced".to_owned()
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Unsupported, Cq::CREATE, reason))
    }
}

//! Tickets, and their stable encoding.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use anyverbs::Access;
use serde::{Deserialize, Serialize};

use crate::layout::{EncodedLayout, Pairing};
use crate::{Error, Layout, Result};

const MAGIC: &[u8; 3] = b"avT";
const VERSION: u8 = 1;
pub(crate) const MAX_ADDRESSES: usize = 16;

/// All that another engine needs in order to use a [`Lease`](crate::Lease).
///
/// It travels as [bytes](Self::to_bytes), as text (`Display` and `FromStr`) or through serde, in a
/// versioned form that later releases will read. Whoever has it can use the lease, so keep it out of
/// logs. `Debug` does not show its secret.
#[derive(Clone)]
pub struct Ticket {
    whole: Arc<Whole>,
    part: Option<Layout>,
}

struct Whole {
    owner: OwnerId,
    proof: Proof,
    access: Access,
    layout: Layout,
    body: Vec<u8>,
}

/// Where an engine listens, and what tells it from an earlier or later one there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct OwnerId {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) incarnation: u64,
}

/// What a holder shows to the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Proof {
    pub(crate) lease: u64,
    secret: [u8; 16],
    /// Of the ticket's body, so that one that was changed on its way is refused.
    checksum: u32,
}

/// `docs/formats.md` describes it, and it must not change.
#[derive(Serialize, Deserialize)]
struct Body {
    owner: OwnerId,
    lease: u64,
    secret: [u8; 16],
    access: u32,
    layout: EncodedLayout,
}

impl Ticket {
    pub(crate) fn new(owner: OwnerId, lease: u64, access: Access, layout: Layout) -> Self {
        let (secret, encoded) = (crate::random(), EncodedLayout::from(&layout));
        let fields = Body { owner, lease, secret, access: access.bits(), layout: encoded };
        let body = crate::encode(&fields, Vec::new());
        let proof = Proof { lease, secret, checksum: crc32fast::hash(&body) };
        let whole = Whole { owner: fields.owner, proof, access, layout, body };
        Self { whole: Arc::new(whole), part: None }
    }

    /// How many bytes a transfer with it has.
    pub fn len(&self) -> usize {
        self.part.as_ref().unwrap_or(&self.whole.layout).len()
    }

    /// Whether it is for no bytes, and so only for notices.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it is for writing, for reading or for both.
    pub fn access(&self) -> Access {
        self.whole.access
    }

    /// The first address at which the lease's engine listens.
    pub fn address(&self) -> SocketAddr {
        self.whole.owner.addresses[0]
    }

    /// A ticket for some of the lease's bytes, so that several transfers or senders can fill it.
    ///
    /// The layout's offsets count the bytes of the whole lease, from 0 and in their order. A part
    /// hides nothing: its holder can make any other part.
    pub fn part(&self, layout: impl Into<Layout>) -> Result<Self> {
        let layout = layout.into();
        let checked = layout.check_within(self.whole.layout.len(), "the lease");
        checked.map_err(|error| error.during("take a part of a ticket"))?;
        Ok(Self { whole: self.whole.clone(), part: Some(layout) })
    }

    /// Whether it is a [part](Self::part).
    pub fn is_part(&self) -> bool {
        self.part.is_some()
    }

    /// The stable encoding.
    pub fn to_bytes(&self) -> Vec<u8> {
        let part = self.part.as_ref().map(EncodedLayout::from);
        crate::encode(&part, [&MAGIC[..], &[VERSION], &self.whole.body].concat())
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) made, in this release or an earlier one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(bytes).map_err(|error| error.during("decode a ticket"))
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let bytes = match bytes.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) => rest,
            Some([version, ..]) => {
                return Err(Error::invalid(format_args!(
                    "it is of version {version}, but this release reads only version {VERSION}"
                )));
            }
            _ => return Err(Error::invalid("it does not begin with \"avT\" and a version")),
        };
        let damaged = |_| Error::invalid("it is cut short or damaged");
        let (fields, rest) = postcard::take_from_bytes::<Body>(bytes).map_err(damaged)?;
        let (part, excess) =
            postcard::take_from_bytes::<Option<EncodedLayout>>(rest).map_err(damaged)?;
        let (Body { owner, lease, secret, access, layout }, excess) = (fields, excess.len());
        let (count, layout) = (owner.addresses.len(), Layout::from(layout));
        if excess > 0 {
            return Err(Error::invalid(format_args!("it has {excess} bytes too many")));
        } else if !(1..=MAX_ADDRESSES).contains(&count) {
            let reason = format!("it has {count} addresses, but must have 1 to {MAX_ADDRESSES}");
            return Err(Error::invalid(reason));
        }
        layout.check_within(usize::MAX, "a memory")?;
        let body = bytes[..bytes.len() - rest.len()].to_vec();
        let proof = Proof { lease, secret, checksum: crc32fast::hash(&body) };
        let whole =
            Whole { owner, proof, access: Access::from_bits_truncate(access), layout, body };
        let whole = Self { whole: Arc::new(whole), part: None };
        part.map_or(Ok(whole.clone()), |part| whole.part(part))
    }

    pub(crate) fn owner(&self) -> &OwnerId {
        &self.whole.owner
    }

    pub(crate) fn proof(&self) -> Proof {
        self.whole.proof
    }

    /// Of the whole lease, in its owner's memory.
    pub(crate) fn layout(&self) -> &Layout {
        &self.whole.layout
    }

    pub(crate) fn part_layout(&self) -> Option<&Layout> {
        self.part.as_ref()
    }

    pub(crate) fn paired_with<'a>(&'a self, local: &'a Layout) -> Pairing<'a> {
        Pairing { local, remote: self.layout(), part: self.part_layout() }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("address", &self.address())
            .field("lease", &self.proof().lease)
            .field("access", &self.access())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// Editors and shells add white space and byte order marks, so those are ignored.
    fn from_str(text: &str) -> Result<Self> {
        let digits = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
        let flawed = |error| Error::invalid(format_args!("it is not hexadecimal ({error})"));
        Self::from_bytes(&hex::decode(digits).map_err(|it| flawed(it).during("decode a ticket"))?)
    }
}

/// The text in a format that people read, and the bytes in any other.
impl Serialize for Ticket {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => self.to_bytes().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Ticket {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let decoded = match deserializer.is_human_readable() {
            true => String::deserialize(deserializer)?.parse(),
            false => Self::from_bytes(&Vec::deserialize(deserializer)?),
        };
        decoded.map_err(serde::de::Error::custom)
    }
}

//! The numbers by which completions name requests. They are the library's, and none repeats while
//! a completion for it can exist.

/// From the lowest bit: whether it is a receive, the ring's index, and the position. The upper half
/// of the indices names [pools](crate::recv_pool) instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WrId(pub(crate) u64);

impl WrId {
    pub(crate) const RING_BITS: u32 = 24;
    /// How many rings a completion queue can have, and how many pools a process.
    const RINGS: usize = 1 << (Self::RING_BITS - 2);
    /// How many positions an index has.
    pub(crate) const POSITIONS: u64 = 1 << (u64::BITS - Self::RING_BITS);

    #[inline(always)]
    pub(crate) fn in_ring(ring: u64, position: u64) -> Self {
        Self(position << Self::RING_BITS | ring)
    }

    /// The request `count` positions later in the same ring.
    #[inline(always)]
    pub(crate) fn plus(self, count: usize) -> Self {
        Self(self.0.wrapping_add((count as u64) << Self::RING_BITS))
    }

    pub(crate) fn pooled(pool: usize, position: u64) -> Self {
        Self(position << Self::RING_BITS | ((Self::RINGS + pool) as u64) << 1 | 1)
    }

    /// Names an operation on a list of tags, which completes through the pool of this receive.
    pub(crate) fn to_operation(self) -> Self {
        Self(self.0 & !1)
    }

    /// The receive that an [operation](Self::to_operation) was named after.
    pub(crate) fn to_receive(self) -> Self {
        Self(self.0 | 1)
    }

    /// The same, with one bit of the position inverted.
    pub(crate) fn toggle(self, bit: usize) -> Self {
        Self(self.0 ^ (bit as u64) << Self::RING_BITS)
    }

    #[inline(always)]
    pub(crate) fn is_pooled(self) -> bool {
        self.ring() >= Self::RINGS
    }

    pub(crate) fn pool(self) -> Option<usize> {
        self.ring().checked_sub(Self::RINGS)
    }

    /// The place of this request among `slots` of them, which is a power of two.
    #[inline(always)]
    pub(crate) fn place(self, slots: usize) -> usize {
        (self.0 >> Self::RING_BITS) as usize & (slots - 1)
    }

    #[inline(always)]
    pub(crate) fn is_receive(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline(always)]
    pub(crate) fn ring(self) -> usize {
        (self.0 >> 1) as usize % (2 * Self::RINGS)
    }

    /// How far this request is behind `position`.
    #[inline(always)]
    pub(crate) fn after(self, position: u64) -> u64 {
        self.0.wrapping_sub(position << Self::RING_BITS) >> Self::RING_BITS
    }
}

/// Hands out the indices of rings or of pools, each with a position that it has never had.
#[derive(Default)]
pub(crate) struct Indices {
    /// Indices to use again, each with the position where its last user ended.
    free: Vec<(usize, u64)>,
    len: usize,
}

impl Indices {
    pub(crate) fn take(&mut self) -> (usize, u64) {
        self.free.pop().unwrap_or_else(|| {
            assert!(self.len < WrId::RINGS, "there are too many work queues");
            self.len += 1;
            // Starting at 1 keeps a zeroed completion from naming a request.
            (self.len - 1, 1)
        })
    }

    /// An index that has used half of its positions is retired, so every user gets at least half.
    pub(crate) fn give_back(&mut self, index: usize, end: u64) {
        if end < WrId::POSITIONS / 2 {
            self.free.push((index, end));
        }
    }
}

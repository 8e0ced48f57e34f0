//! The little that the shared structures need from the rest of the device.
#![allow(dead_code)]

use zerocopy::FromBytes;

/// Cache lines mean nothing to the model.
#[derive(FromBytes)]
pub(crate) struct CachePadded<T>(T);

impl<T> std::ops::Deref for CachePadded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub(crate) type ArenaHeader = u32;

/// No thread waits directly, so every wake-up is the service thread's.
#[derive(FromBytes)]
pub(crate) struct DirectWaiter;

impl DirectWaiter {
    pub(crate) fn wake(&self) -> bool {
        false
    }
}

pub(crate) mod limits {
    pub(crate) const MAX_QP: usize = 1 << 14;
    pub(crate) const MAX_CQ: usize = 2;
    pub(crate) const MAX_ATTACHMENTS: usize = 1;
    pub(crate) const MAX_FLOWS: usize = 1;
    pub(crate) const MAX_HOST_PORTS: u8 = 1;

    pub(crate) const KEY_INDICES: usize = 1;

    pub(crate) fn key_index(_: u32) -> usize {
        0
    }
}

pub(crate) mod types {
    #[derive(Clone, Copy, Default)]
    pub(crate) struct MrPermissions {
        pub(crate) pd: u32,
        pub(crate) qp_num: u32,
        pub(crate) access: u32,
        pub(crate) iova: u64,
        pub(crate) len: u64,
    }

    #[derive(Clone, Copy, Default)]
    pub(crate) struct Sge {
        pub(crate) addr: u64,
        pub(crate) len: u32,
        pub(crate) key: u32,
    }
}

pub(crate) mod os {
    use crate::atomic::AtomicU64;

    /// Payloads are not copied: a check keeps them in cells, on which loom detects races.
    pub(crate) struct Span<'a>(&'a [AtomicU64]);

    impl<'a> Span<'a> {
        pub(crate) fn of_words(words: &'a [AtomicU64]) -> Self {
            Self(words)
        }

        pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
            self.0.get(offset / 8..(offset + len).div_ceil(8)).map(Self)
        }
    }

    pub(crate) mod prefetch {
        pub(crate) fn for_reading<T>(_: *const T) {}
        pub(crate) fn for_writing<T>(_: *const T) {}
    }

    pub(crate) mod process {
        pub(crate) type LivenessFutex = u32;
    }
}

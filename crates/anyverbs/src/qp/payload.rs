//! The memory that requests take.

use crate::memory::{Held, Loan};
use crate::raw::Poster;
use crate::{Buffer, ExposedRange, SharedBuffer};

/// The bytes that a request sends.
///
/// | From | Is |
/// |---|---|
/// | `&[u8]`, `&[u8; N]`, or `[u8; N]` up to 32 bytes | Inline: copied when posted, up to the queue pair's `max_inline_data` |
/// | [`Buffer`] or `Vec<Buffer>` | Moved, and returned by the completion |
/// | [`SharedBuffer`], `Vec<SharedBuffer>` or [`ExposedRange`] | Held until the completion is dropped |
#[derive(Debug)]
#[doc(alias("ibv_wr_set_sge", "ibv_wr_set_sge_list", "ibv_wr_set_inline_data"))]
pub struct Source<'a> {
    pub(super) payload: Payload<'a>,
    pub(super) held: Held,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Small([u8; Poster::SMALL], u8),
    /// The held memory, and the part of it that is on loan if it is.
    Held(Part),
}

/// The start and the end of a part of a buffer.
pub(crate) type Part = (usize, usize);

/// The memory that a request fills: a [`Buffer`], a `Vec<Buffer>` or an [`ExposedRange`].
#[derive(Debug)]
pub struct Target {
    pub(super) part: Part,
    pub(super) held: Held,
}

impl Target {
    #[inline(always)]
    pub(super) fn whole(held: Held) -> Self {
        Self { part: (0, 0), held }
    }

    #[inline(always)]
    fn loaned(Loan { buffer, range }: Loan) -> Self {
        Self { part: (range.start, range.end), held: Held::Loan(buffer) }
    }

    #[inline(always)]
    pub(super) fn into_source<'a>(self) -> Source<'a> {
        Source { payload: Payload::Held(self.part), held: self.held }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { payload: Payload::Borrowed(bytes), held: Held::Nothing }
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<[u8; N]> for Source<'_> {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        const { assert!(N <= Poster::SMALL, "pass a longer array by reference") };
        let mut small = [0; Poster::SMALL];
        small[..N].copy_from_slice(&bytes);
        Self { payload: Payload::Small(small, N as u8), held: Held::Nothing }
    }
}

macro_rules! conversions {
    ($($into:ty: |$value:ident: $from:ty| $make:expr;)*) => {$(
        impl From<$from> for $into {
            #[inline]
            fn from($value: $from) -> Self {
                $make
            }
        }
    )*};
}

conversions! {
    Target: |buffer: Buffer| Target::whole(Held::Buffer(buffer));
    Target: |buffers: Vec<Buffer>| Target::whole(Held::Buffers(buffers.into()));
    Target: |range: ExposedRange| Target::loaned(range.0);
    Source<'_>: |buffer: Buffer| Target::from(buffer).into_source();
    Source<'_>: |buffers: Vec<Buffer>| Target::from(buffers).into_source();
    Source<'_>: |range: ExposedRange| Target::from(range).into_source();
    Source<'_>: |shared: SharedBuffer| Target::loaned(shared.0).into_source();
    Source<'_>: |shared: Vec<SharedBuffer>| {
        let loans = shared.into_iter().map(|shared| shared.0).collect::<Vec<_>>();
        Target::whole(Held::Loans(loans.into())).into_source()
    };
}

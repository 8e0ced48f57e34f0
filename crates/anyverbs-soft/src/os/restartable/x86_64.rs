//! The sequences for x86-64. Each keeps its progress in registers, and may restart at any
//! instruction.

use std::arch::asm;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use super::area::{self, Area, SIGNATURE};
use super::{Atomic, Permit};
use crate::os::Span;

/// Above this length `rep movsb` is the fastest copy, unless its two addresses lie differently in
/// their words: on AMD's Zen it is then twenty times slower.
const STRING_COPY: usize = 2048;

/// Runs the instructions if the permit holds, and says whether it did. Label 5 ends them, and
/// labels from 7 on are free.
macro_rules! sequence {
    ($this:expr, $permit:expr, [$($line:expr),* $(,)?], $($operands:tt)*) => {{
        let (word, value): Permit = $permit;
        let is_done: usize;
        asm!(
            // The kernel's `struct rseq_cs`: version, flags, start, length and abort address.
            ".pushsection .data.rel.ro.rseq_cs, \"aw\"",
            ".balign 32",
            "2: .long 0, 0",
            ".quad 4f, 5f - 4f, 3f",
            ".popsection",
            "jmp 3f",
            "6: xor {scratch:e}, {scratch:e}",
            "jmp 5f",
            // The signature is the operand of an undefined instruction.
            ".byte 0x0f, 0xb9, 0x3d",
            ".long {signature}",
            "3: lea {scratch}, [rip + 2b]",
            "mov [{area} + {rseq_cs}], {scratch}",
            "4: cmp [{word}], {value:e}",
            "jne 6b",
            $($line,)*
            "5: mov qword ptr [{area} + {rseq_cs}], 0",
            signature = const SIGNATURE,
            rseq_cs = const offset_of!(Area, rseq_cs),
            area = in(reg) $this.0.as_ptr(),
            word = in(reg) word.as_ptr(),
            value = in(reg) value,
            scratch = out(reg) is_done,
            $($operands)*
            options(nostack),
        );
        is_done != 0
    }};
}

/// Copies `len` bytes, at least `width`, in steps of that. The last step overlaps the one before.
macro_rules! in_steps {
    ($this:expr, $permit:expr, ($to:expr, $from:expr, $len:expr), $width:literal,
     [$($line:expr),* $(,)?], $($operands:tt)*) => {
        sequence!(
            $this,
            $permit,
            [
                "7:",
                $($line,)*
                "cmp {at}, {last}",
                "je 5f",
                concat!("lea {next}, [{at} + ", $width, "]"),
                "cmp {next}, {last}",
                "cmova {next}, {last}",
                "mov {at}, {next}",
                "jmp 7b",
            ],
            to = in(reg) $to,
            from = in(reg) $from,
            last = in(reg) $len - $width,
            at = inout(reg) 0_usize => _,
            next = out(reg) _,
            $($operands)*
        )
    };
}

/// The calling thread's means of making restartable stores. It cannot leave the thread, and is
/// kept no longer than one verb.
#[derive(Clone, Copy)]
pub(crate) struct Restartable(NonNull<Area>);

impl Restartable {
    #[inline(always)]
    pub(crate) fn for_this_thread() -> Option<Self> {
        area::current().map(Self)
    }

    /// Like [`Span::copy_from`]. Returns false if the permit ended before the last byte landed.
    #[inline(always)]
    pub(crate) fn copy(self, permit: Permit, target: Span, source: Span) -> bool {
        let (target, source) = (target.as_iovec(), source.as_iovec());
        let (to, from) = (target.iov_base.cast::<u8>(), source.iov_base.cast::<u8>());
        let len = target.iov_len.min(source.iov_len);
        // SAFETY: both spans are mapped for `len` bytes, and no sequence goes beyond them.
        unsafe {
            if len >= 8 && (to.addr() + len).is_multiple_of(8) {
                let last = from.add(len - 8).cast::<u64>().read_unaligned();
                (len == 8 || self.copy_unordered(permit, to, from, len - 8))
                    && sequence!(self, permit, ["mov [{to}], {last}"],
                        to = in(reg) to.add(len - 8), last = in(reg) last,)
            } else if len > 0 {
                let last = from.add(len - 1).read();
                (len == 1 || self.copy_unordered(permit, to, from, len - 1))
                    && sequence!(self, permit, ["mov [{to}], {last}"],
                        to = in(reg) to.add(len - 1), last = in(reg_byte) last,)
            } else {
                true
            }
        }
    }

    /// # Safety
    /// `len` is not zero, and that many bytes can be read at `from` and written at `to`.
    #[inline(never)]
    unsafe fn copy_unordered(self, permit: Permit, to: *mut u8, from: *mut u8, len: usize) -> bool {
        let bytes = (to, from, len);
        // SAFETY: each arm's length is at least its width, so all steps lie in the caller's ranges.
        unsafe {
            match len {
                ..8 => in_steps!(
                    self,
                    permit,
                    (to, from, len),
                    1,
                    ["mov {next:l}, [{from} + {at}]", "mov [{to} + {at}], {next:l}"],
                ),
                8..16 => in_steps!(
                    self,
                    permit,
                    (to, from, len),
                    8,
                    ["mov {next}, [{from} + {at}]", "mov [{to} + {at}], {next}"],
                ),
                16..128 => self.copy_vectors(permit, bytes),
                _ if len > STRING_COPY && (to.addr() ^ from.addr()).is_multiple_of(8) => {
                    sequence!(self, permit, ["rep movsb"],
                        inout("rdi") to => _, inout("rsi") from => _, inout("rcx") len => _,)
                }
                _ if is_x86_feature_detected!("avx") => self.copy_lines(permit, bytes),
                _ => self.copy_vectors(permit, bytes),
            }
        }
    }

    /// # Safety
    /// As for [`Self::copy_unordered`], with at least 16 bytes.
    #[inline(always)]
    unsafe fn copy_vectors(self, permit: Permit, (to, from, len): Bytes) -> bool {
        // SAFETY: all steps lie in the caller's ranges.
        unsafe {
            in_steps!(self, permit, (to, from, len), 16,
                ["movups {data}, [{from} + {at}]", "movups [{to} + {at}], {data}"],
                data = out(xmm_reg) _,)
        }
    }

    /// # Safety
    /// As for [`Self::copy_unordered`], with at least 128 bytes, on a processor that has AVX.
    #[target_feature(enable = "avx")]
    unsafe fn copy_lines(self, permit: Permit, (to, from, len): Bytes) -> bool {
        // A store that crosses a cache line costs two, so a long copy first aligns its target.
        let head = if len > STRING_COPY { to.align_offset(64) } else { 0 };
        // SAFETY: all steps lie in the caller's ranges, of which more than 128 bytes follow `head`.
        let is_done = unsafe {
            (head == 0 || self.copy_vectors(permit, (to, from, 64)))
                && in_steps!(self, permit, (to.add(head), from.add(head), len - head), 128,
                    [
                        "vmovups {a}, [{from} + {at}]",
                        "vmovups {b}, [{from} + {at} + 32]",
                        "vmovups {c}, [{from} + {at} + 64]",
                        "vmovups {d}, [{from} + {at} + 96]",
                        "vmovups [{to} + {at}], {a}",
                        "vmovups [{to} + {at} + 32], {b}",
                        "vmovups [{to} + {at} + 64], {c}",
                        "vmovups [{to} + {at} + 96], {d}",
                    ],
                    a = out(ymm_reg) _, b = out(ymm_reg) _, c = out(ymm_reg) _, d = out(ymm_reg) _,)
        };
        // Dirty upper halves would slow the SSE code that follows.
        std::arch::x86_64::_mm256_zeroupper();
        is_done
    }

    /// Returns the word's earlier value, or nothing if the permit has ended. The operation is its
    /// sequence's last instruction, so it happens once or not at all.
    #[inline(always)]
    pub(crate) fn atomic(self, permit: Permit, word: &AtomicU64, atomic: Atomic) -> Option<u64> {
        let at = word.as_ptr();
        let before: u64;
        // SAFETY: each is one atomic instruction on an atomic.
        let is_done = unsafe {
            match atomic {
                Atomic::Add(addend) => sequence!(self, permit, ["lock xadd [{at}], {data}"],
                    at = in(reg) at, data = inout(reg) addend => before,),
                Atomic::Swap(new) => sequence!(self, permit, ["xchg [{at}], {data}"],
                    at = in(reg) at, data = inout(reg) new => before,),
                Atomic::CompareSwap { expected, new } => {
                    sequence!(self, permit, ["lock cmpxchg [{at}], {new}"],
                        at = in(reg) at, new = in(reg) new, inout("rax") expected => before,)
                }
            }
        };
        is_done.then_some(before)
    }
}

/// A copy's target, source and length.
type Bytes = (*mut u8, *mut u8, usize);

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;

    use super::*;

    #[test]
    fn copy_is_exact_at_every_length_and_alignment_and_needs_its_permit() {
        let (this, word) = (Restartable::for_this_thread().unwrap(), AtomicU32::new(5));
        let mut source: Vec<u8> = (1..=251).cycle().take(5000).collect();
        let lengths = || (0..=280).chain(2047..2070).chain([4096, 4105, 5000]);
        for (offset, len) in (0..70).flat_map(|offset| lengths().map(move |len| (offset, len))) {
            let mut target = [0; 5080];
            let mut copy = |value| {
                let span = Span::of_bytes(&mut target).get(offset, len).unwrap();
                (this.copy((&word, value), span, Span::of_bytes(&mut source)), target)
            };
            assert!(copy(4) == (len == 0, [0; 5080]), "{len} bytes at {offset}");
            let (is_done, target) = copy(5);
            let expected =
                [&vec![0; offset], &source[..len], &vec![0; 5080 - offset - len]].concat();
            assert!(is_done && target[..] == expected, "{len} bytes at {offset}");
        }
    }

    #[test]
    fn atomics_give_the_earlier_value_and_need_their_permit() {
        let (this, permit) = (Restartable::for_this_thread().unwrap(), AtomicU32::new(5));
        let word = AtomicU64::new(1);
        let steps = [
            (Atomic::Add(2), 1),
            (Atomic::Swap(7), 3),
            (Atomic::CompareSwap { expected: 6, new: 8 }, 7),
            (Atomic::CompareSwap { expected: 7, new: 9 }, 7),
        ];
        for (atomic, before) in steps {
            assert_eq!(this.atomic((&permit, 4), &word, atomic), None);
            assert_eq!(this.atomic((&permit, 5), &word, atomic), Some(before));
        }
        assert_eq!(word.into_inner(), 9);
    }
}

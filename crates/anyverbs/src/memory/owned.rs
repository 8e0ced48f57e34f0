//! The program's own memory, of the kinds that can be registered.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use zerocopy::{FromBytes, IntoBytes};

/// Memory that can be handed over for [registration](crate::ProtectionDomain::register): a vector
/// or a boxed slice of bytes, floats or arrays, a [`Plain`] vector of anything else, or a `BytesMut`.
///
/// # Safety
/// The bytes are initialized, may take any values, and stay valid and in place until the value is
/// dropped or moved. Nothing else reads or writes them, in this process or another.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be registered as it is",
    note = "wrap a vector of integers or of other plain data: `anyverbs::Plain(vector)`"
)]
pub unsafe trait OwnedMemory: Send + Sync + 'static {
    /// The bytes. This is called once, when the value has been put on the heap.
    fn bytes(&mut self) -> NonNull<[u8]>;
}

/// A vector of any plain data, to be registered: integers, `half`'s floats, or a struct that derives
/// [`zerocopy`]'s `FromBytes` and `IntoBytes`.
///
/// Wider integers need this wrapper because `register(vec![0; n])` would otherwise mean `i32`s.
///
/// ```
/// # use anyverbs::Plain;
/// # let pd = anyverbs::Device::open_best()?.alloc_pd()?;
/// let mut tokens = pd.register(Plain(vec![0_u32; 100]))?;
/// tokens[..4].copy_from_slice(&7_u32.to_ne_bytes());
/// let Plain::<u32>(tokens) = tokens.into_memory()?;
/// assert_eq!(tokens[0], 7);
/// # Ok::<(), anyverbs::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plain<T>(pub Vec<T>);

macro_rules! owned {
    ($([$($generics:tt)*] $memory:ty: |$it:ident| $elements:expr;)*) => {$(
        // SAFETY: the elements are the value's own, and move only if it is changed. `as_mut_bytes`
        // takes only those that have no padding and allow every bit pattern.
        unsafe impl<$($generics)*> OwnedMemory for $memory {
            fn bytes(&mut self) -> NonNull<[u8]> {
                let $it = self;
                $elements[..].as_mut_bytes().into()
            }
        }
    )*};
}

owned! {
    [] Vec<u8>: |it| it;
    [] Vec<f32>: |it| it;
    [] Vec<f64>: |it| it;
    [] Box<[u8]>: |it| it;
    [] Box<[f32]>: |it| it;
    [] Box<[f64]>: |it| it;
    [T: FromBytes + IntoBytes + Send + Sync + 'static, const N: usize] Vec<[T; N]>: |it| it;
    [T: FromBytes + IntoBytes + Send + Sync + 'static, const N: usize] Box<[[T; N]]>: |it| it;
    [T: FromBytes + IntoBytes + Send + Sync + 'static] Plain<T>: |it| it.0;
}

#[cfg(feature = "bytes")]
owned! {
    [] bytes::BytesMut: |it| it;
}

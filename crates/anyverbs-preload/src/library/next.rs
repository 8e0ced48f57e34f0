//! Finding the function that ours interposes: rdma-core's, or the C library's.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, without_provenance_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::keeping_errno;

const UNKNOWN: *mut c_void = without_provenance_mut(1);

/// The next definition of a symbol in the loader's order. It takes no lock of its own, so it works
/// before constructors have run and after a fork.
pub(super) struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a zero byte.
    pub(super) const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no zero byte") };
        Self { name, address: AtomicPtr::new(UNKNOWN) }
    }

    /// `F` is the type of a pointer to the function.
    ///
    /// # Safety
    /// The symbol has that type.
    #[inline]
    pub(super) unsafe fn get<F>(&self) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the address is the symbol's, whose type is `F`, and the sizes are equal.
        self.address().map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    #[inline]
    pub(super) fn address(&self) -> Option<NonNull<c_void>> {
        let known = self.address.load(Relaxed);
        NonNull::new(if known == UNKNOWN { self.look_up() } else { known })
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        let name = self.name.as_ptr();
        // SAFETY: the name and the versions are C strings.
        let address = keeping_errno(|| unsafe {
            // Before 2.36, glibc's `dlsym` gives these in their oldest versions, which differ.
            let newest = match self.name.to_bytes() {
                b"realpath" => Some(c"GLIBC_2.3"),
                b"nftw" | b"nftw64" => Some(c"GLIBC_2.3.3"),
                b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
                _ => None,
            };
            let find = |version: &CStr| libc::dlvsym(libc::RTLD_NEXT, name, version.as_ptr());
            let mut address = newest.map_or(std::ptr::null_mut(), find);
            if address.is_null() {
                address = libc::dlsym(libc::RTLD_NEXT, name);
            }
            // Some releases of glibc keep `__xstat` only under the architecture's first version.
            for version in [c"GLIBC_2.2.5", c"GLIBC_2.17"] {
                if address.is_null() {
                    address = find(version);
                }
            }
            if address.is_null() {
                // The program must not take our failure for its own.
                libc::dlerror();
            }
            address
        });
        self.address.store(address, Relaxed);
        address
    }
}

/// The library that holds `address`, which must stay loaded.
pub(super) fn file_of(address: *const c_void) -> Option<&'static Path> {
    // SAFETY: `Dl_info` is plain pointers, and its name lasts as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0)
            .then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())))
    }
}

/// The next function of this name, if any library has one. It must have the type given.
macro_rules! next {
    ($name:ident: fn($($argument:ty),*) $(-> $result:ty)?) => {{
        use $crate::library::next::Next;
        static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));
        NEXT.get::<unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?>()
    }};
}

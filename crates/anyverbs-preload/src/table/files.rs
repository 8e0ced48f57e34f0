// The C library's functions through which programs look for a device's files, and `ioctl`. They
// have no version, so that they match any. `open` and `ioctl` are variadic, and Linux passes their
// last argument the same way.
exports! {
    "" {
        fn stat(path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn stat64(path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn lstat(path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn lstat64(path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn fstatat(at: c_int, path: *const c_char, status: *mut c_void, flags: c_int) -> c_int
            = file(path, -1);
        fn fstatat64(at: c_int, path: *const c_char, status: *mut c_void, flags: c_int) -> c_int
            = file(path, -1);
        fn statx(at: c_int, path: *const c_char, flags: c_int, mask: c_uint, status: *mut c_void)
            -> c_int = file(path, -1);
        fn __xstat(abi: c_int, path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn __xstat64(abi: c_int, path: *const c_char, status: *mut c_void) -> c_int
            = file(path, -1);
        fn __lxstat(abi: c_int, path: *const c_char, status: *mut c_void) -> c_int = file(path, -1);
        fn __lxstat64(abi: c_int, path: *const c_char, status: *mut c_void) -> c_int
            = file(path, -1);
        fn access(path: *const c_char, mode: c_int) -> c_int = file(path, -1);
        fn eaccess(path: *const c_char, mode: c_int) -> c_int = file(path, -1);
        fn euidaccess(path: *const c_char, mode: c_int) -> c_int = file(path, -1);
        fn faccessat(at: c_int, path: *const c_char, mode: c_int, flags: c_int) -> c_int
            = file(path, -1);
        fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int = file(path, -1);
        fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int = file(path, -1);
        fn openat(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int
            = file(path, -1);
        fn openat64(at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int
            = file(path, -1);
        fn __open_2(path: *const c_char, flags: c_int) -> c_int = file(path, -1);
        fn __open64_2(path: *const c_char, flags: c_int) -> c_int = file(path, -1);
        fn fopen(path: *const c_char, mode: *const c_char) -> *mut c_void = file(path, null_mut());
        fn fopen64(path: *const c_char, mode: *const c_char) -> *mut c_void
            = file(path, null_mut());
        fn opendir(path: *const c_char) -> *mut c_void = file(path, null_mut());
        fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int
            = ioctl(request, argument);
    }
}

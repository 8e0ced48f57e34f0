// The C library's functions: those through which programs look for a device's files, `ioctl`, and
// those that decide how a process ends. They have no version, so that they match any. `open` and
// `ioctl` are variadic, and Linux passes their last argument the same way.
exports! {
    "" {
        fn stat(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn stat64(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn lstat(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn lstat64(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn statfs(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn statfs64(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn statvfs(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn statvfs64(path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn __xstat(abi: c_int, path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn __xstat64(abi: c_int, path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn __lxstat(abi: c_int, path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn __lxstat64(abi: c_int, path: Text, status: Any) -> c_int = looks(HERE, path, -1);
        fn fstatat(at: c_int, path: Text, status: Any, flags: c_int) -> c_int = looks(at, path, -1);
        fn fstatat64(at: c_int, path: Text, status: Any, flags: c_int) -> c_int
            = looks(at, path, -1);
        fn __fxstatat(abi: c_int, at: c_int, path: Text, status: Any, flags: c_int) -> c_int
            = looks(at, path, -1);
        fn __fxstatat64(abi: c_int, at: c_int, path: Text, status: Any, flags: c_int) -> c_int
            = looks(at, path, -1);
        fn statx(at: c_int, path: Text, flags: c_int, mask: c_uint, status: Any) -> c_int
            = looks(at, path, -1);
        fn access(path: Text, mode: c_int) -> c_int = looks(HERE, path, -1);
        fn eaccess(path: Text, mode: c_int) -> c_int = looks(HERE, path, -1);
        fn euidaccess(path: Text, mode: c_int) -> c_int = looks(HERE, path, -1);
        fn faccessat(at: c_int, path: Text, mode: c_int, flags: c_int) -> c_int
            = looks(at, path, -1);
        fn getxattr(path: Text, name: Text, value: Any, size: usize) -> isize
            = looks(HERE, path, -1);
        fn lgetxattr(path: Text, name: Text, value: Any, size: usize) -> isize
            = looks(HERE, path, -1);
        fn listxattr(path: Text, list: Any, size: usize) -> isize = looks(HERE, path, -1);
        fn llistxattr(path: Text, list: Any, size: usize) -> isize = looks(HERE, path, -1);
        fn readlink(path: Text, target: Any, size: usize) -> isize = looks(HERE, path, -1);
        fn __readlink_chk(path: Text, target: Any, size: usize, room: usize) -> isize
            = looks(HERE, path, -1);
        fn readlinkat(at: c_int, path: Text, target: Any, size: usize) -> isize
            = looks(at, path, -1);
        fn __readlinkat_chk(at: c_int, path: Text, target: Any, size: usize, room: usize) -> isize
            = looks(at, path, -1);

        fn chdir(path: Text) -> c_int = looks(HERE, path, -1);
        fn opendir(path: Text) -> Any = looks(HERE, path, null_mut());
        fn readdir(stream: *mut libc::DIR) -> *mut libc::dirent64 = lists(stream);
        fn readdir64(stream: *mut libc::DIR) -> *mut libc::dirent64 = lists(stream);
        fn scandir(path: Text, list: Any, filter: Any, order: Any) -> c_int = looks(HERE, path, -1);
        fn scandir64(path: Text, list: Any, filter: Any, order: Any) -> c_int
            = looks(HERE, path, -1);
        fn scandirat(at: c_int, path: Text, list: Any, filter: Any, order: Any) -> c_int
            = looks(at, path, -1);
        fn scandirat64(at: c_int, path: Text, list: Any, filter: Any, order: Any) -> c_int
            = looks(at, path, -1);
        fn ftw(path: Text, visit: Any, descriptors: c_int) -> c_int = looks(HERE, path, -1);
        fn ftw64(path: Text, visit: Any, descriptors: c_int) -> c_int = looks(HERE, path, -1);
        fn nftw(path: Text, visit: Any, descriptors: c_int, flags: c_int) -> c_int
            = looks(HERE, path, -1);
        fn nftw64(path: Text, visit: Any, descriptors: c_int, flags: c_int) -> c_int
            = looks(HERE, path, -1);
        fn glob(pattern: Text, flags: c_int, on_error: Any, glob: *mut Glob) -> c_int
            = globs(pattern, flags, glob);
        fn glob64(pattern: Text, flags: c_int, on_error: Any, glob: *mut Glob) -> c_int
            = globs(pattern, flags, glob);

        fn realpath(path: Text, resolved: *mut c_char) -> *mut c_char = resolves(path);
        fn __realpath_chk(path: Text, resolved: *mut c_char, room: usize) -> *mut c_char
            = resolves(path);
        fn canonicalize_file_name(path: Text) -> *mut c_char = resolves(path);
        fn getcwd(folder: *mut c_char, size: usize) -> *mut c_char = resolves();

        fn open(path: Text, flags: c_int, mode: c_uint) -> c_int = opens(HERE, path, -1, flags);
        fn open64(path: Text, flags: c_int, mode: c_uint) -> c_int = opens(HERE, path, -1, flags);
        fn openat(at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int
            = opens(at, path, -1, flags);
        fn openat64(at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int
            = opens(at, path, -1, flags);
        fn __open_2(path: Text, flags: c_int) -> c_int = opens(HERE, path, -1, flags);
        fn __open64_2(path: Text, flags: c_int) -> c_int = opens(HERE, path, -1, flags);
        fn __openat_2(at: c_int, path: Text, flags: c_int) -> c_int = opens(at, path, -1, flags);
        fn __openat64_2(at: c_int, path: Text, flags: c_int) -> c_int = opens(at, path, -1, flags);
        fn fopen(path: Text, mode: Text) -> Any = opens(HERE, path, null_mut());
        fn fopen64(path: Text, mode: Text) -> Any = opens(HERE, path, null_mut());
        fn freopen(path: Text, mode: Text, stream: Any) -> Any = opens(HERE, path, null_mut());
        fn freopen64(path: Text, mode: Text, stream: Any) -> Any = opens(HERE, path, null_mut());

        fn ioctl(fd: c_int, request: c_ulong, argument: Any) -> c_int = ioctl(request, argument);
        fn sigaction(number: c_int, action: Any, old: Any) -> c_int
            = sets_action(number, !action.is_null(), -1);
        fn signal(number: c_int, handler: usize) -> usize
            = sets_action(number, true, libc::SIG_ERR);
        fn _exit(status: c_int) = exits(status);
        fn _Exit(status: c_int) = exits(status);
    }
}

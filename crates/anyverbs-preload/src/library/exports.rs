//! Turns the rows of `src/table` into functions.
//!
//! A row ends with its route:
//!
//! | Route | The call goes to |
//! |---|---|
//! | `verb(object)` | `soft0` or rdma-core, whichever owns the object |
//! | `cards(object, failure, action, feature)` | rdma-core; `soft0` says that it lacks this |
//! | `probe(object)` | The same without a word, since programs call it to learn whether it works |
//! | `cm()` | The process's connection manager: rdma-core's or `soft0`'s |
//! | `cm_or(call)` | rdma-core's connection manager if the process has that, or else `call` |
//! | `rsockets()` | The same, but `soft0` says that it lacks them |
//! | `next_or(value)` | rdma-core, if it is loaded |
//! | `own(function)` | A function of this crate |
//! | `looks(at, path, failure)`, `opens(..)` | The C library, with another path if this one is ours |
//! | `resolves(path)` | The same, and the path that comes back is put as programs are to see it |
//! | `lists(stream)` | The C library, and then any folder of ours that belongs in the listing |
//! | `globs(pattern, flags, glob)` | The C library, which is told to use our `opendir` and `stat` |
//! | `sets_action(signal, ..)` | The C library; `--stats` then catches a signal that would kill |
//! | `exits(status)` | The kernel, once `--stats` has printed |
//! | `ioctl(request, argument)` | The C library, once `soft0` has made way for a userfaultfd |
//!
//! Each function is named `anyverbs_NAME`, and only the linker gives it its C name. So the command,
//! which links this crate too, keeps its own `open`.
//!
//! The functions are `C-unwind` and own nothing, because `pthread_cancel` unwinds through those
//! that block.

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};
use std::ptr::null_mut;

use anyverbs_sys::*;

use super::next::Next;
use super::owner::Owned;
use super::{
    buffers, devices, kernel, manager, names, rates, report, soft, sysfs, userfault, waits,
};

const NO: c_int = libc::EOPNOTSUPP;
const SHARING: &str = "sharing of objects between processes";
const COUNTERS: &str = "completion counters";

/// Runs `$call`, or fails if the C library lacks the function.
macro_rules! in_libc {
    ($function:ident = $next:expr, $failure:expr, $call:block) => {
        if let Some($function) = $next $call else {
            set_errno(libc::ENOSYS);
            $failure
        }
    };
}

macro_rules! route {
    (verb($object:expr), $name:ident $arguments:tt, $next:expr) => {
        if !$object.is_on_card() {
            (soft().$name) $arguments
        } else if let Some(next) = $next {
            next $arguments
        } else {
            (Verbs::UNSUPPORTED.$name) $arguments
        }
    };
    (cards($object:expr, $failure:expr, $action:expr, $feature:expr), $name:ident $arguments:tt,
        $next:expr) => {
        if !$object.is_on_card() {
            report::unsupported($action, $feature);
            $failure
        } else if let Some(next) = $next {
            next $arguments
        } else {
            set_errno(NO);
            $failure
        }
    };
    (probe($object:expr), $name:ident $arguments:tt, $next:expr) => {
        if $object.is_on_card() && let Some(next) = $next {
            next $arguments
        } else {
            set_errno(NO);
            NO
        }
    };
    (cm(), $name:ident $arguments:tt, $next:expr) => {
        if !manager::is_on_cards() {
            (manager::soft().$name) $arguments
        } else if let Some(next) = $next {
            next $arguments
        } else {
            (CmVerbs::UNSUPPORTED.$name) $arguments
        }
    };
    (cm_or($call:expr), $name:ident $arguments:tt, $next:expr) => {
        if manager::is_on_cards() && let Some(next) = $next { next $arguments } else { $call }
    };
    (rsockets(), $name:ident $arguments:tt, $next:expr) => {
        route!(
            cm_or({
                report::unsupported(concat!("call ", stringify!($name)), "rsockets");
                -1
            }),
            $name $arguments,
            $next
        )
    };
    (next_or($value:expr), $name:ident $arguments:tt, $next:expr) => {
        if let Some(next) = $next { next $arguments } else { $value }
    };
    (own($function:path), $name:ident $arguments:tt, $next:expr) => {
        $function $arguments
    };
    (looks($at:expr, $path:ident, $failure:expr), $name:ident $arguments:tt, $next:expr) => {
        in_libc!(next = $next, $failure, {
            sysfs::redirect(($at, $path), (Use::Looks, $failure), move |$path, _| next $arguments)
        })
    };
    (opens($at:expr, $path:ident, $failure:expr $(, $flags:ident)?), $name:ident $arguments:tt,
        $next:expr) => {
        in_libc!(next = $next, $failure, {
            sysfs::redirect(($at, $path), (Use::Opens, $failure), move |$path, _allowed| {
                $(let $flags = $flags & _allowed;)?
                next $arguments
            })
        })
    };
    (resolves(), $name:ident $arguments:tt, $next:expr) => {
        in_libc!(next = $next, null_mut(), { sysfs::calls::show(next $arguments) })
    };
    (resolves($path:ident), $name:ident $arguments:tt, $next:expr) => {
        sysfs::calls::show(route!(looks(HERE, $path, null_mut()), $name $arguments, $next))
    };
    (lists($stream:ident), $name:ident $arguments:tt, $next:expr) => {
        in_libc!(next = $next, null_mut(), {
            let entry = next $arguments;
            if entry.is_null() { sysfs::listing::next_entry($stream) } else { entry }
        })
    };
    (globs($pattern:ident, $flags:ident, $glob:ident), $name:ident $arguments:tt, $next:expr) => {
        in_libc!(next = $next, libc::GLOB_ABORTED, {
            let $flags = sysfs::calls::prepare_glob($pattern, $flags, $glob);
            next $arguments
        })
    };
    (sets_action($signal:ident, $sets:expr, $failure:expr), $name:ident $arguments:tt,
        $next:expr) => {
        in_libc!(next = $next, $failure, {
            let result = next $arguments;
            if $sets && result != $failure {
                anyverbs_soft::catch_if_default($signal);
            }
            result
        })
    };
    (exits($status:ident), $name:ident $arguments:tt, $next:expr) => {{
        anyverbs_soft::finish_before_exit();
        if let Some(next) = $next {
            next $arguments
        }
        libc::syscall(libc::SYS_exit_group, $status);
    }};
    (ioctl($request:ident, $argument:ident), $name:ident $arguments:tt, $next:expr) => {
        in_libc!(next = $next, -1, {
            userfault::ioctl($request, $argument, move || next $arguments)
        })
    };
}

macro_rules! exports {
    ($($version:literal {
        $(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $route:ident $how:tt;)*
    })*) => {
        $($(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                pub(super) static NEXT: Next = Next::new(concat!(stringify!($name), "\0"));

                #[unsafe(export_name = concat!("anyverbs_", stringify!($name)))]
                #[allow(unused_unsafe)]
                unsafe extern "C-unwind" fn export($($argument: $type),*) $(-> $result)? {
                    // SAFETY: the row has the C function's type, and every route requires of the
                    // arguments only what that function's man page does.
                    unsafe {
                        route!(
                            $route $how,
                            $name($($argument),*),
                            NEXT.get::<unsafe extern "C-unwind" fn($($type),*) $(-> $result)?>()
                        )
                    }
                }
            }
        )*)*

        /// The next definition of each of these symbols.
        #[allow(dead_code)]
        pub(super) static HIDDEN: &[&Next] = &[$($(&$name::NEXT,)*)*];
    };
}

mod verbs {
    use super::*;
    include!("../table/verbs.rs");
}

mod cm {
    use super::*;
    type Id = *mut rdma_cm_id;
    type Address = *mut libc::sockaddr;
    include!("../table/cm.rs");
}

mod c_library {
    use sysfs::Use;
    use sysfs::calls::Glob;

    use super::*;
    type Text = *const c_char;
    type Any = *mut c_void;
    const HERE: c_int = libc::AT_FDCWD;
    include!("../table/libc.rs");
}

/// The library's constructor. `open` may be called in a signal handler, or while another thread
/// holds the loader's lock, where it could not look anything up.
#[unsafe(export_name = "anyverbs_start")]
extern "C" fn start() {
    for next in c_library::HIDDEN {
        next.address();
    }
    super::keeping_errno(sysfs::check_working_folder);
    if anyverbs_soft::variables::is_started_by_run() && super::is_on("ANYVERBS_STATS") {
        anyverbs_soft::expect_stats();
    }
}

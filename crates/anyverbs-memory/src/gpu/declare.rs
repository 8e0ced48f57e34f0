//! What the declarations in `abi` become: Rust types, and a table of functions filled at run time.

macro_rules! types {
    ($($name:ident = $type:ty => $hip:tt | $cuda:tt;)*) => {
        $(pub(super) type $name = $type;)*
    };
}

macro_rules! structs {
    ($($name:ident => $hip:tt | $cuda:tt { $($field:ident: $type:ty => $h:tt | $c:tt,)* })*) => {
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub(super) struct $name {
                $(pub(super) $field: $type,)*
            }
        )*
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:literal => $hip:tt | $cuda:tt;)*) => {
        $(pub(super) const $name: $type = $value;)*
    };
}

macro_rules! functions {
    ($($name:ident($($arg:ident: $type:ty),*) => $hip:tt | $cuda:tt;)*) => {
        /// A runtime's functions. Each is also a method, which fails if the runtime lacks it.
        pub(super) struct Api {
            pub(super) vendor: super::Vendor,
            $(pub(super) $name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        impl Api {
            pub(super) fn resolve(
                vendor: super::Vendor,
                library: &libloading::os::unix::Library,
            ) -> Self {
                Self {
                    vendor,
                    $($name: match vendor.pick(stringify!($hip), stringify!($cuda)) {
                        "_" => None,
                        // SAFETY: the field has the type that the header gives this symbol.
                        symbol => unsafe { library.get(symbol.as_bytes()) }.ok().map(|it| *it),
                    },)*
                }
            }

            $(
                /// # Safety
                /// The arguments are valid for the C function, as the vendor's header describes it.
                #[allow(dead_code, reason = "`check` calls two of the fields directly")]
                pub(super) unsafe fn $name(
                    &'static self,
                    $($arg: $type),*
                ) -> Result<(), super::failure::Failure> {
                    // SAFETY: the pointer has the header's type, the runtime is never unloaded, and
                    // the caller passes arguments that the C function accepts.
                    let status = self.$name.map(|function| unsafe { function($($arg),*) });
                    self.check(self.vendor.pick(stringify!($hip), stringify!($cuda)), status)
                }
            )*
        }
    };
}

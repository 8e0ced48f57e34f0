//! Events for `tracing`. Without that feature they compile to nothing.

/// `event!(LEVEL, name = value, ..., "message")`. Each value is shown by `Display`.
macro_rules! event {
    ($level:ident, $($name:ident = $value:expr,)* $message:literal) => {{
        #[cfg(feature = "tracing")]
        tracing::event!(target: "anyverbs", tracing::Level::$level, $($name = %$value,)* $message);
        #[cfg(not(feature = "tracing"))]
        let _ = || ($(_ = &$value,)*);
    }};
}
pub(crate) use event;

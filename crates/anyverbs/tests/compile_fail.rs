//! Misuses that would be unsound do not compile. `TRYBUILD=overwrite` renews the messages.

#[test]
fn misuses_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}

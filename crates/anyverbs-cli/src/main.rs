//! The `anyverbs` command.

fn main() -> std::process::ExitCode {
    anyverbs_cli::main(Vec::new(), std::env::args_os().skip(1)).into()
}

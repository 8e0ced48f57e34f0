//! What `run` has said on stderr about the program and its environment.

use super::*;

fn stderr(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn program_that_uses_no_queue_pair_says_so_once_and_its_children_do_not() {
    let user = User::new();
    for program in [&["true"][..], &["sh", "-c", "ls /sys/class/infiniband; /bin/true; exit"]] {
        let said = stderr(user.anyverbs(&["run", "--stats", "--"]).args(program));
        assert!(said.lines().count() == 1 && said.ends_with("used no queue pair\n"), "{said}");
        assert_eq!(stderr(user.anyverbs(&["run", "--"]).args(program)), "");
    }
    assert_eq!(stderr(user.anyverbs(&["env", "--ports=2"]).env("ANYVERBS_STATS", "1")), "");
}

#[test]
fn rust_program_with_its_own_device_is_not_said_to_have_used_none() {
    let bench = [ANYVERBS, "bench", "--op=send", "--millis=1"];
    let said = stderr(User::new().anyverbs(&["run", "--hide-cards", "--stats", "--"]).args(bench));
    assert!(said.contains("the queue pairs of") && !said.contains("no queue pair"), "{said}");
}

#[test]
fn misspelt_variable_is_reported_once() {
    let user = User::new();
    let line = "anyverbs: the variable ANYVERBS_STAT is unknown; did you mean ANYVERBS_STATS?\n";
    for arguments in
        [&["env"][..], &["info"], &["run", "--", "true"], &["run", "--", ANYVERBS, "info"]]
    {
        assert_eq!(
            stderr(user.anyverbs(arguments).env("ANYVERBS_STAT", "1")),
            line,
            "{arguments:?}"
        );
    }
}

#[test]
fn every_variable_in_the_manual_is_known() {
    let user = User::new();
    let Ok(pages) = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")) else {
        return println!("skipped: the manual is not in the package");
    };
    let text: String =
        pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()).collect();
    let words = text.split(|c: char| !c.is_ascii_uppercase() && !c.is_ascii_digit() && c != '_');
    let names: Vec<_> =
        words.filter(|it| it.starts_with("ANYVERBS_") && !it.ends_with('_')).collect();
    assert!(names.len() > 20, "{names:?}");
    assert_eq!(
        stderr(user.anyverbs(&["completions", "bash"]).envs(names.iter().map(|it| (it, "")))),
        ""
    );
}

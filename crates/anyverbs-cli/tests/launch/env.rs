//! Printing the settings.

use super::*;

#[test]
fn a_shell_that_evaluates_env_has_what_run_sets() {
    let user = User::new();
    let awkward = [
        ("XDG_CACHE_HOME", user.path(r#"it's"`a`;\*"#).into_os_string()),
        ("ASAN_OPTIONS", "log_path='$(a b)'\n".into()),
    ];
    let show = "printenv LD_PRELOAD ASAN_OPTIONS ANYVERBS_SERVED ANYVERBS_QUIET";
    let mut run = user.anyverbs(&["run", "--served", "--quiet", "--", "sh", "-c", show]);
    let expected = stdout(run.envs(awkward.clone()));
    assert!(expected.contains("it's") && expected.ends_with("\n1\n1\n"), "{expected}");

    let eval = r#"eval "$("$0" env --served --quiet)""#;
    let mut shell = user.command("sh", &["-c", &format!("{eval}; {eval}; {show}"), ANYVERBS]);
    assert_eq!(stdout(shell.envs(awkward)), expected);
}

#[test]
fn plain_lines_are_the_variables_as_they_are() {
    let user = User::new();
    let plain = stdout(&mut user.anyverbs(&["env", "--plain", "--served"]));
    let names: Vec<_> = plain.lines().map(|line| line.split_once('=').unwrap().0).collect();
    assert_eq!(names[..3], ["LD_PRELOAD", "ASAN_OPTIONS", "ANYVERBS_SERVED"]);
    let all = stdout(&mut user.anyverbs(&["run", "--served", "--", "env"]));
    assert!(plain.lines().all(|line| all.lines().any(|it| it == line)), "{plain}\n{all}");
}

#[test]
fn plain_refuses_a_value_that_would_become_two_lines() {
    let user = User::new();
    let mut env = user.anyverbs(&["env", "--plain"]);
    assert_fails(env.env("ASAN_OPTIONS", "a=1\nOTHER=2"), 1, "line break");
}

#[test]
fn stacks_get_their_settings_unless_the_user_has_set_them() {
    let user = User::new();
    let mut env = user.anyverbs(&["env", "--plain", "--hide-cards", "--netdev=lo"]);
    let has = |text: &str, line| text.lines().any(|it| it == line);
    let plain = stdout(&mut env);
    assert!(has(&plain, "UCX_FENCE_MODE=weak") && has(&plain, "UCX_TLS=^sm,tcp"), "{plain}");
    // libfabric would find no provider on loopback.
    assert!(!plain.contains("FI_"), "{plain}");
    let plain = stdout(env.env("UCX_FENCE_MODE", "strong").env("UCX_TLS", "tcp"));
    assert!(!plain.contains("UCX_") && has(&plain, "MPIR_CVAR_NOLOCAL=1"), "{plain}");
}

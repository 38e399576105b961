//! Completions and manual pages.

use std::fs;

use super::*;

/// What bash offers for the last word of `line`.
fn completions_of(line: &str) -> String {
    let ask = r#"eval "$("$0" completions bash)"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _verbcast "$1" "${@: -1}" "${@: -2:1}"; echo -n "${COMPREPLY[*]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", ask, env!("CARGO_BIN_EXE_verbcast")]).args(line.split(' '));
    finish(start(&mut bash), 0).0
}

#[test]
fn bash_completes_commands_flags_and_values_and_nothing_hidden() {
    assert_eq!(completions_of("verbcast ke"), "key");
    assert_eq!(completions_of("verbcast bench --memb"), "--members");
    assert_eq!(completions_of("verbcast bench allr"), "allreduce");
    assert_eq!(completions_of("verbcast plan --format js"), "json");
}

#[test]
fn other_shells_get_their_scripts_and_an_unknown_one_the_choices() {
    for shell in ["zsh", "Fish"] {
        assert!(run(&format!("completions {shell}"), 0).0.contains("block-size"));
    }
    assert!(run("completions csh", 2).1.contains("bash"));
}

#[test]
fn each_command_gets_a_manual_page_in_a_new_folder() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("man/man1");
    finish(start(command("man").arg(&folder)), 0);
    let page = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    assert!(page("verbcast.1").contains(r"verbcast\-bench(1)"));
    assert!(page("verbcast-bench.1").contains(r"\-\-block\-size"));

    let (_, stderr) = finish(start(command("man").arg(folder.join("verbcast.1"))), 1);
    assert!(stderr.contains("cannot write the manual pages into"), "{stderr}");
}

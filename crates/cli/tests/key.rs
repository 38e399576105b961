//! `verbcast key`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

fn key(home: &Path, args: &[&str], status: i32) -> (String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_verbcast"));
    command.arg("key").args(args).env_clear().env("HOME", home).current_dir(home);
    let Output { status: ended, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(ended.code(), Some(status), "{stdout}{stderr}");
    (stdout, stderr)
}

#[test]
fn the_key_is_private_made_once_and_shown_only_when_asked() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".config/verbcast/key");
    let (stdout, advice) = key(home.path(), &[], 0);
    let first = fs::read_to_string(&path).unwrap();
    assert_eq!(stdout, format!("{}\n", path.display()));
    assert!(advice.contains("new key") && advice.contains("scp") && !advice.contains(first.trim()));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);

    assert!(key(home.path(), &[], 0).1.contains("is kept"));
    assert_eq!(key(home.path(), &["--show"], 0).0, first);
    fs::write(&path, format!("\u{feff}{}\r\n", first.trim())).unwrap();
    assert_eq!(key(home.path(), &["--show"], 0).0, first);
}

#[test]
fn a_named_file_is_quoted_and_never_overwritten() {
    let (home, name) = (tempfile::tempdir().unwrap(), "my $(key)");
    assert!(key(home.path(), &["--key-file", name], 0).1.contains(" 'my $(key)' "));
    fs::write(home.path().join(name), "notes").unwrap();
    assert!(key(home.path(), &["--key-file", name, "--show"], 1).1.contains("holds no key"));
    assert_eq!(fs::read_to_string(home.path().join(name)).unwrap(), "notes");
}

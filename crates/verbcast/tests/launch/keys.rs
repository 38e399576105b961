//! Where the key comes from.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::thread;

use verbcast::{Key, Node};

use crate::rig::{User, assert_fails, assert_job};

fn write(path: &Path, bytes: &[u8], mode: u32) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn calls_made_at_once_create_one_private_file() {
    let user = User::new();
    let (path, settings) = (user.key_file(), Node::builder().key_file(user.key_file()));
    let create = || (settings.create_key_file().unwrap().is_new, fs::read(&path).unwrap());
    let calls =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(create)).map(|it| it.join().unwrap()));
    assert_eq!(calls.iter().filter(|(is_new, _)| *is_new).count(), 1);
    assert!(calls.iter().all(|(_, key)| *key == calls[0].1));
    let folder = path.parent().unwrap();
    assert_eq!((mode(&path), mode(folder), folder.read_dir().unwrap().count()), (0o600, 0o700, 1));
    settings.build().unwrap();
}

#[test]
fn a_key_file_works_however_it_was_saved() {
    let (user, key) = (User::new(), Key::generate().unwrap().to_hex());
    let windows = format!("\u{feff}  {} \r\n\r\n", key.to_uppercase());
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let [config, other] = ["elsewhere", "other"].map(|name| user.home.path().join(name));
    write(&user.key_file(), windows.as_bytes(), 0o600);
    write(&config.join("verbcast/key"), key.as_bytes(), 0o400);
    write(&other, &utf16, 0o600);
    let ways = [
        String::new(),
        format!("VERBCAST_KEY={key} HOME=/nonexistent"),
        format!("XDG_CONFIG_HOME={} HOME=/nonexistent", config.display()),
        format!("VERBCAST_KEY_FILE={} HOME=/nonexistent", other.display()),
    ];
    let start = |(rank, way)| user.start(&[], &format!("{} {way}", user.place(rank, 4)));
    assert_job(ways.iter().enumerate().map(start), 4);
}

#[test]
fn a_bad_key_file_is_refused_with_the_remedy_and_never_overwritten() {
    let (user, key) = (User::new(), Key::generate().unwrap().to_hex());
    let (path, settings) = (user.key_file(), Node::builder().key_file(user.key_file()));
    assert!(settings.clone().build().unwrap_err().to_string().contains("cannot read the key file"));
    for (text, mode, words) in [
        (&key[..], 0o640, "chmod 600"),
        (&key[..], 0o604, "chmod 600"),
        (&key[1..], 0o600, "holds no key"),
        ("", 0o600, "holds no key"),
    ] {
        write(&path, text.as_bytes(), mode);
        for error in
            [settings.clone().build().unwrap_err(), settings.create_key_file().unwrap_err()]
        {
            let error = error.to_string();
            assert!(error.contains(words) && !error.contains(&key[1..]), "{error}");
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn across_hosts_a_missing_key_says_how_to_make_one() {
    let variables = "VERBCAST_RANK=1 VERBCAST_SIZE=2 VERBCAST_RENDEZVOUS=node1.invalid:7400";
    assert_fails(User::new().start(&[], variables), "run `verbcast key`");
}

#[test]
fn the_key_of_local_jobs_is_random_and_kept_only_in_a_private_folder() {
    let name = format!("verbcast-{}", rustix::process::geteuid().as_raw());
    let keys = [User::new(), User::new()].map(|user| {
        assert_job([0, 1].map(|rank| user.start(&[], &user.place(rank, 2))), 2);
        let folder = user.home.path().join(&name);
        assert_eq!((mode(&folder), mode(&folder.join("key"))), (0o700, 0o600));
        let key = fs::read(folder.join("key")).unwrap();

        let moved = user.home.path().join("moved");
        fs::rename(&folder, &moved).unwrap();
        symlink(&moved, &folder).unwrap();
        assert_fails(user.start(&[], &user.place(0, 2)), "not a folder of this user alone");
        fs::remove_file(&folder).unwrap();
        fs::rename(&moved, &folder).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        assert_fails(user.start(&[], &user.place(0, 2)), "not a folder of this user alone");
        key
    });
    assert_ne!(keys[0], keys[1]);
}

//! The list of files that `verbcast copy` sends.

// The command has no library. This is a symbolic link to its file, which `cargo package` follows.
#[allow(dead_code)]
mod list;

use std::collections::HashMap;
use std::path::{Component, PathBuf};

use crate::Decoder;
use list::{Entry, Folder, Kind, List, Time};

/// A list, whose paths must be distinct, stay beneath their top, and lead through folders only.
pub const FILE_LIST: Decoder = Decoder {
    samples: || {
        vec![encoded(&[
            entry(None, b"...", Kind::Link { target: b"/etc".into() }),
            entry(None, b".a", Kind::Folder),
            entry(None, b".b", Kind::File { len: 1 << 62 }),
            entry(Some(1), b"a.b", Kind::Folder),
            entry(Some(3), b"\xff", Kind::File { len: 0 }),
        ])]
    },
    decode: |bytes| {
        let Ok(list) = List::decode(bytes) else { return false };
        let mut kinds = HashMap::from([(PathBuf::new(), &Kind::Folder)]);
        for (index, entry) in list.entries().iter().enumerate() {
            let path = list.path(Some(index));
            assert!(path.components().all(|it| matches!(it, Component::Normal(_))), "{path:?}");
            assert!(path.file_name() == Some(list.name(index)) && path.as_os_str().len() < 4096);
            assert_eq!(kinds[path.parent().unwrap()], &Kind::Folder);
            assert!(kinds.insert(path, &entry.kind).is_none());
        }
        assert!(list.files().map(|(_, len)| u128::from(len)).sum::<u128>() < 1 << 63);
        assert_eq!(List::decode(&list.encode().unwrap()).unwrap().entries(), list.entries());
        true
    },
};

fn entry(folder: Folder, name: &[u8], kind: Kind) -> Entry {
    let time = Time { seconds: -1, nanos: 999_999_999 };
    let name = name.into();
    Entry { folder, name, kind, mode: 0o7777, user: 0, group: 0, accessed: time, modified: time }
}

fn encoded(entries: &[Entry]) -> Vec<u8> {
    entries.iter().flat_map(|entry| postcard::to_vec(entry).unwrap()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_accepted(entries: &[Entry]) -> bool {
        (FILE_LIST.decode)(&encoded(entries))
    }

    #[test]
    fn no_name_leads_outside() {
        let scratch = list::scratch_name(1, Some(2));
        for name in ["", ".", "..", "/", "/etc", "a/b", "../a", "a\0", &"n".repeat(256), &scratch] {
            assert!(!is_accepted(&[entry(None, name.as_bytes(), Kind::Folder)]), "{name}");
        }
        let link = || entry(None, b"a", Kind::Link { target: b"/".into() });
        for second in [(Some(0), b"b"), (Some(1), b"b"), (Some(2), b"b"), (None, b"a")] {
            assert!(!is_accepted(&[link(), entry(second.0, second.1, Kind::Folder)]), "{second:?}");
        }
        assert!(is_accepted(&[link(), entry(None, b"b", Kind::Folder)]));
    }

    #[test]
    fn a_path_past_the_limit_is_refused() {
        let nested = |depth: usize| entry(depth.checked_sub(1), &[b'n'; 255], Kind::Folder);
        let entries: Vec<_> = (0..17).map(nested).collect();
        assert!(is_accepted(&entries[..16]) && !is_accepted(&entries));
    }
}

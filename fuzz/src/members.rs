//! What users, launchers and other members say. No harness dials or looks up what it has parsed.

use std::fmt::{Debug, Display};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use rustix::net::{self, AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType};
use verbcast::fuzzing as door;
use verbcast::{Address, Fabric, Interfaces, Key, Node, Pool, Ports, Schedule, Sum};
use verbcast_reduce::{Tally, fold};

use crate::{Decoder, joined, link_after};

const KEY: &str = "00112233445566778899aabbccddeeff00112233445566778899AABBCCDDEEFF";

/// Addresses, interfaces, ports, keys, sizes, seconds, fabrics and schedules.
pub const TEXT: Decoder = Decoder {
    samples: || {
        texts(&[
            "192.0.2.1+[2001:db8::1]+Node7.example.:7400",
            "[fe80::1%eth0]:1",
            "eth1,10.1.0.0/16 [::1] 2001:db8::/32",
            "7400-7499",
            KEY,
            "1.5e3 MiB",
            "4_096k",
            "0.5 s",
            "shm",
            "binomial",
        ])
    },
    decode: |bytes| {
        let text = &String::from_utf8_lossy(bytes);
        let key = text.parse::<Key>();
        assert!(key.iter().all(|key| key.to_hex().eq_ignore_ascii_case(text.trim())));
        let size = verbcast::parse_size(text);
        assert!(size.iter().all(|it| verbcast::parse_size(&it.to_string()) == Ok(*it)));
        (key.is_ok() || size.is_ok())
            | verbcast::parse_seconds(text).is_ok()
            | reads_back::<Address>(text)
            | reads_back::<Interfaces>(text)
            | reads_back::<Ports>(text)
            | reads_back::<Fabric>(text)
            | reads_back::<Schedule>(text)
    },
};

/// A key file.
pub const KEY_FILE: Decoder = Decoder {
    samples: || {
        let utf16 =
            format!("\u{feff}{KEY}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        vec![format!("{KEY}\n").into(), utf16]
    },
    decode: |bytes| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).unwrap();
        let accepted = Node::builder().key_file(file.path()).create_key_file().is_ok();
        assert!(!accepted || bytes.iter().filter(|it| it.is_ascii_graphic()).count() == KEY.len());
        accepted
    },
};

/// The variables of each launcher, Slurm's lists of nodes and tasks among them.
pub const LAUNCHERS: Decoder = Decoder {
    samples: || {
        texts(&[
            "SLURM_PROCID=4 SLURM_STEP_ID=0 SLURM_NTASKS=5 SLURM_NODEID=2 SLURM_STEP_RESV_PORTS=7-9 \
             SLURM_STEP_NODELIST=rack[1-2]n[07-09,12],login SLURM_STEP_TASKS_PER_NODE=2(x2),1",
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=prterun-gpu-a-13@1",
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 \
             OMPI_MCA_orte_hnp_uri=7.0;tcp://192.0.2.1,198.51.100.1:5000;tcp6://[2001:db8::1]:5001",
            "PMI_RANK=1 PMI_SIZE=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3 PMI_HOSTNAME=node1",
            "RANK=2 WORLD_SIZE=8 LOCAL_RANK=2 MASTER_ADDR=trainer0 MASTER_PORT=29500",
        ])
    },
    decode: |bytes| {
        let text = String::from_utf8_lossy(bytes);
        let pairs = || text.split(' ').filter_map(|pair| pair.split_once('='));
        let placement = door::place(&|name| Some(pairs().find(|it| it.0 == name)?.1.into()));
        placement.inspect(|it| assert!(it.rank.index() < it.size && it.size <= 1 << 16)).is_some()
    },
};

/// The answers of a PMI server.
pub const PMI: Decoder = Decoder {
    samples: || {
        texts(&["cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=kvs_7_0\ncmd=put_result rc=0\n\
            cmd=barrier_out\ncmd=get_result rc=0 value=node1:7400\ncmd=finalize_ack\n"])
    },
    decode: |bytes| {
        // In packets, so that each answer comes by itself, as from a server that waits to be asked.
        let (socket, server) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        for line in bytes.split_inclusive(|&byte| byte == b'\n').take(8) {
            net::send(&server, line, SendFlags::DONTWAIT).unwrap();
        }
        net::shutdown(&server, Shutdown::Write).unwrap();
        door::ask_pmi(&UnixStream::from(socket))
    },
};

/// What members and rank 0 say at the rendezvous.
pub const RENDEZVOUS: Decoder = Decoder {
    samples: || {
        let in_pieces = |letter: Vec<u8>| {
            let (first, last) = letter.split_at(letter.len() / 2);
            joined(&[[&[0], first].concat(), [&[1], last].concat()])
        };
        door::letters().into_iter().map(in_pieces).collect()
    },
    decode: |bytes| door::hear_requests(link_after(bytes)) | door::hear_reply(link_after(bytes)),
};

/// The batches that an accumulator's reader gets.
pub const BATCH: Decoder = Decoder {
    samples: || vec![[7, 1000, 2].map(u64::to_le_bytes).concat()],
    decode: |bytes| {
        let mut tally = Tally::new(Pool::new().unwrap(), fold::<u64, Sum>, 8);
        let accepted = tally.add_batch(bytes).and_then(|()| tally.add_batch(bytes)).is_ok();
        assert_eq!(accepted, bytes.len() == 24);
        tally.take().inspect(|it| assert_eq!(it.pieces, 2)).map(|it| it.seal()).is_some()
    },
};

fn texts(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|&text| text.into()).collect()
}

/// Whether `text` is a `T`. If so, that prints as text which means the same.
fn reads_back<T: FromStr + Display + Debug + PartialEq>(text: &str) -> bool {
    let Ok(value) = text.parse::<T>() else { return false };
    assert_eq!(value.to_string().parse().ok(), Some(value), "from {text:?}");
    true
}

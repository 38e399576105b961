//! Passes rank 0's host to the other members through Hydra's store of keys and values.
//!
//! Hydra kills a job when a process that has spoken PMI ends without `finalize`, and closes the
//! socket after that word. So a process can ask only once, and leaves a note for later meetings.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use filedescriptor::FileDescriptor;

use super::mpich::Process;
use super::{no_rendezvous, place};
use crate::launch::private;
use crate::{Address, Error, Rank};

const MAX_LINE_BYTES: u64 = 4096;
const NOTE_PREFIX: &str = "mpiexec-";

#[derive(Debug)]
pub(crate) struct Server {
    pub(in crate::launch) proxy: Option<Process>,
    pub(in crate::launch) fd: Option<RawFd>,
    /// This member's host.
    pub(in crate::launch) host: String,
}

impl Server {
    /// The rendezvous. The first call in a job returns once all members have made it.
    pub(crate) fn ask(&self, rank: Rank, timeout: Duration) -> Result<Address, Error> {
        let fail = |why: &str| no_rendezvous(why, "-genv VERBCAST_RENDEZVOUS ");
        let (Some(proxy), Some(fd)) = (&self.proxy, self.fd) else {
            return Err(fail("the launcher does not say where rank 0 is"));
        };
        let folder = private::folder()?;
        let note = folder.join(format!("{NOTE_PREFIX}{}", proxy.label()));
        if let Ok(text) = fs::read_to_string(&note) {
            return place::parse(&text);
        }
        if fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains("/libmpi")) {
            return Err(fail("this program's MPI library needs the one connection to mpiexec"));
        }
        let socket = connect(fd, proxy, timeout);
        let text = socket.and_then(|socket| self.exchange(&socket, rank)).map_err(|error| {
            fail(&match error.kind() {
                io::ErrorKind::WouldBlock => "a member did not come within the join timeout, and \
                    mpiexec does not say which"
                    .into(),
                _ => format!("cannot ask mpiexec where rank 0 is ({error})"),
            })
        })?;
        remove_old_notes(&folder);
        // Another member on this host may have been first.
        let _ = private::create(&note, &text);
        place::parse(&text)
    }

    pub(in crate::launch) fn exchange(
        &self,
        socket: &UnixStream,
        rank: Rank,
    ) -> io::Result<String> {
        let call = |request: &str, field: &str| call(socket, request, field);
        call("cmd=init pmi_version=1 pmi_subversion=1", "cmd=")?;
        let store = call("cmd=get_my_kvsname", "kvsname=")?;
        let entry = format!("kvsname={store} key=verbcast-rendezvous");
        if rank == Rank(0) {
            let place = place::at(&self.host, place::port_for(&store)).map_err(io::Error::other)?;
            call(&format!("cmd=put {entry} value={place}"), "cmd=")?;
        }
        call("cmd=barrier_in", "cmd=")?;
        let place = call(&format!("cmd=get {entry}"), "value=")?;
        call("cmd=finalize", "cmd=")?;
        Ok(place)
    }
}

fn connect(fd: RawFd, proxy: &Process, timeout: Duration) -> io::Result<UnixStream> {
    let copy = FileDescriptor::dup(&fd).map_err(io::Error::other)?;
    let socket = UnixStream::from(copy.as_fd().try_clone_to_owned()?);
    // A wrapper may have closed the descriptor, and its number may since have gone to another file.
    let maker = rustix::net::sockopt::socket_peercred(&socket)?.pid;
    if maker.as_raw_nonzero().get() as u32 != proxy.id {
        return Err(io::Error::other("PMI_FD was not passed on to this process"));
    }
    socket.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
    Ok(socket)
}

/// Sends a line, and returns a field of the answer.
fn call(mut socket: &UnixStream, request: &str, field: &str) -> io::Result<String> {
    socket.write_all(format!("{request}\n").as_bytes())?;
    let mut answer = String::new();
    BufReader::new(socket.take(MAX_LINE_BYTES)).read_line(&mut answer)?;
    if answer.len() as u64 == MAX_LINE_BYTES && !answer.ends_with('\n') {
        return Err(io::Error::other(format!("its answer has more than {MAX_LINE_BYTES} bytes")));
    }
    let find = |field| answer.split_whitespace().find_map(|word| word.strip_prefix(field));
    let value = find(field).filter(|_| find("rc=").is_none_or(|code| code == "0"));
    value.map(String::from).ok_or_else(|| io::Error::other(format!("it answered {answer:?}")))
}

fn remove_old_notes(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Some(label) = name.to_str().and_then(|it| it.strip_prefix(NOTE_PREFIX)) else {
            continue;
        };
        let proxy = label.split('-').next().and_then(|id| Process::find(id.parse().ok()?));
        if proxy.is_none_or(|proxy| proxy.label() != label) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

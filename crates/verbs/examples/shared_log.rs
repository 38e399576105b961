//! Clients append to a log in a server's memory, and the server's processor takes no part.
//!
//! A client claims a place with a fetch-add, writes its record there, and reads it back. The ends
//! are threads here, and meet over TCP as hosts would. It needs an RDMA device:
//!
//!     cargo run -p verbcast-verbs --example shared_log

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use verbcast_verbs::{Buffer, Completion, Device, Library, QueuePair, RemoteRange};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 2;
const RECORDS_EACH: usize = 3;
/// The log is a word that counts the bytes in use, and then the records.
const HEAD: usize = 8;
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> std::process::ExitCode {
    run().map_err(|error| eprintln!("error: {error}")).map_or(1.into(), |()| 0.into())
}

fn run() -> Result<()> {
    let device = Library::system()?.open(None, None)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let server = listener.local_addr()?;
    let log = Buffer::new(&device, 4096)?.expose_fully()?;

    let clients = Vec::from_iter((0..CLIENTS).map(|client| {
        let (device, socket) = (device.clone(), TcpStream::connect(server));
        thread::spawn(move || append(&device, socket?, client))
    }));
    // A client can reach the log for as long as its queue pair here lives.
    let mut pairs = Vec::new();
    for socket in listener.incoming().take(CLIENTS) {
        let socket = socket?;
        pairs.push(connect(&device, &socket)?);
        // This also tells the client that this end is connected.
        tell(&socket, &log.remote())?;
    }
    clients.into_iter().try_for_each(|client| client.join().expect("a client does not panic"))?;

    let log = log.revoke()?;
    let used = u64::from_ne_bytes(log[..HEAD].try_into()?) as usize;
    let text = std::str::from_utf8(&log[HEAD..][..used])?;
    print!("{text}");
    for (client, number) in (0..CLIENTS).flat_map(|it| (0..RECORDS_EACH).map(move |n| (it, n))) {
        assert_eq!(text.matches(&record(client, number)).count(), 1);
    }
    Ok(())
}

fn append(device: &Device, socket: TcpStream, client: usize) -> Result<()> {
    let mut pair = connect(device, &socket)?;
    let log: RemoteRange = hear(&socket)?;
    // Registering is slow, so two buffers serve for all records.
    let (mut out, mut back) = (Buffer::new(device, 64)?, Buffer::new(device, 64)?);
    for number in 0..RECORDS_EACH {
        let record = record(client, number);
        pair.fetch_add(log, record.len() as u64)?;
        let Completion::Fetched(used) = next(&mut pair)? else { unreachable!() };
        let start = HEAD as u64 + used;
        let place = log.slice(start..start + record.len() as u64).ok_or("the log is full")?;

        out.set_len(record.len());
        back.set_len(record.len());
        out.copy_from_slice(record.as_bytes());
        // The buffers move into the queue pair, and come back in the same order.
        pair.write(out, place)?;
        pair.read(back, place)?;
        (out, back) = match (next(&mut pair)?, next(&mut pair)?) {
            (Completion::Sent(out), Completion::Read(back)) => (out, back),
            _ => unreachable!(),
        };
        assert_eq!(*back, *out);
    }
    Ok(())
}

fn record(client: usize, number: usize) -> String {
    format!("client {client}, record {number}\n")
}

fn connect(device: &Device, socket: &TcpStream) -> Result<QueuePair> {
    let mut pair = QueuePair::new(device, &Default::default())?;
    tell(socket, &pair.endpoint())?;
    pair.connect(&hear(socket)?)?;
    Ok(pair)
}

/// Sends a length, and so many bytes.
fn tell(mut socket: &TcpStream, value: &impl Serialize) -> Result<()> {
    let bytes = postcard::to_vec(value)?;
    Ok(socket.write_all(&[&[u8::try_from(bytes.len())?], &bytes[..]].concat())?)
}

fn hear<T: DeserializeOwned>(mut socket: &TcpStream) -> Result<T> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut len = [0];
    socket.read_exact(&mut len)?;
    let mut bytes = vec![0; len[0].into()];
    socket.read_exact(&mut bytes)?;
    Ok(postcard::from_bytes(&bytes)?)
}

fn next(pair: &mut QueuePair) -> Result<Completion> {
    match pair.wait(PATIENCE)?.ok_or("the server does not answer")? {
        Completion::Failed { failure, .. } => Err(failure.into()),
        done => Ok(done),
    }
}

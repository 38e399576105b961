//! The rendezvous as the members other than rank 0 see it.

use std::time::{Duration, Instant};

use verbcast_fabric::{self as fabric, Endpoint};

use super::line::{Letter, Line};
use super::{Meeting, Met, Reply, Request, after, sleep, until};
use crate::builder::default_listen;
use crate::{Cause, Error, Rank};

/// How long past its timeout a member waits for rank 0 to say who is missing.
const GRACE: Duration = Duration::from_secs(5);

impl Meeting {
    pub(super) fn attend(&self, timeout: Duration) -> Result<Met, Error> {
        let deadline = after(timeout);
        let endpoint = self.endpoint(default_listen(false))?;
        let mut line = self.call(&endpoint, deadline)?;
        line.send(Letter::new(&Request::Arrive(self.arrival(), until(deadline))));
        let failed = |cause| Error::Failed { rank: Rank(0), cause };
        let (mut deadline, mut members) = (after(until(deadline) + GRACE), Vec::new());
        loop {
            match line.poll().map_err(|error| failed(Cause::from(&error)))? {
                Some(Reply::List(list)) => {
                    line.send(Letter::new(&Request::HasList));
                    (deadline, members) = (after(timeout.saturating_add(GRACE)), list);
                }
                Some(Reply::Go(it)) if members.len() == self.size => return Ok((it, members)),
                Some(Reply::Go(_)) => {
                    let error = fabric::Error::Protocol("the member list has another length");
                    return Err(failed(Cause::from(&error)));
                }
                Some(Reply::Failed(error)) => return Err(error),
                None if sleep(&endpoint, deadline) => {}
                None => return Err(self.unreachable("it has stopped answering")),
            }
        }
    }

    /// Dials rank 0 until it answers.
    fn call(&self, endpoint: &Endpoint, deadline: Instant) -> Result<Line, Error> {
        let error = match endpoint.connect(&self.place, until(deadline)) {
            Ok(link) => return Ok(Line::new(link)),
            Err(error) => error,
        };
        Err(self.unreachable(&match error {
            fabric::Error::WrongKey => "it does not accept this member's key; give every member \
                the same key, and each job a rendezvous of its own"
                .into(),
            _ if until(deadline).is_zero() => {
                format!("it did not come within {:?} ({error})", self.timeout)
            }
            _ => error.to_string(),
        }))
    }

    fn unreachable(&self, why: &str) -> Error {
        let reason = format!("at the rendezvous {}, {why}", self.place);
        Error::Unreachable { rank: Rank(0), reason }
    }
}

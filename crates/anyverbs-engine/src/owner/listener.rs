//! Accepting connections, of which those that have shown no ticket are few and short.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::{AbortHandle, yield_now};
use tokio::time::{sleep, timeout};

use super::{Owner, connection};

/// The oldest makes room for another, so that a flood keeps nobody out.
const MAX_STRANGERS: usize = 128;
/// How long a stranger has to show a valid ticket.
const TIMEOUT: Duration = Duration::from_secs(5);
const OUT_OF_DESCRIPTORS: Duration = Duration::from_millis(10);

/// Stops listening when it is dropped, even if a forked child has a copy of the socket.
struct Listening(TcpListener);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both);
    }
}

pub(super) fn accept(listener: TcpListener, owner: Arc<Owner>) -> impl Future<Output = ()> {
    serve(Listening(listener), owner)
}

async fn serve(listener: Listening, owner: Arc<Owner>) {
    let mut strangers = VecDeque::<AbortHandle>::new();
    loop {
        let accepted = listener.0.accept().await;
        strangers.retain(|task| !task.is_finished());
        if accepted.is_err() || strangers.len() == MAX_STRANGERS {
            strangers.pop_front().inspect(|oldest| oldest.abort());
        }
        let Ok((stream, address)) = accepted else {
            sleep(OUT_OF_DESCRIPTORS).await;
            continue;
        };
        let owner = owner.clone();
        let task = tokio::spawn(async move {
            match timeout(TIMEOUT, connection::admit(owner, stream, address)).await {
                Ok(Ok(connection)) => drop(tokio::spawn(connection.serve())),
                Ok(Err(error)) => tracing::debug!(%address, %error, "dropped a stranger"),
                Err(_) => tracing::debug!(%address, "dropped a stranger that showed no ticket"),
            }
        });
        strangers.push_back(task.abort_handle());
        yield_now().await;
    }
}

//! Errors as code for sockets sees them.

use std::error::Error as _;
use std::io::{self, ErrorKind::*};

use anyverbs::Error;

use super::*;

#[track_caller]
fn assert_like_socket(error: impl Into<Error>, kind: io::ErrorKind, peer: SocketAddr) {
    let error = error.into();
    assert_eq!(error.peer_addr(), Some(peer), "{error}");
    assert_eq!(error.to_string().matches(&peer.to_string()).count(), 1, "{error}");
    assert_eq!(io::Error::from(error.clone()).kind(), kind, "{error}");
}

#[test]
fn errors_name_the_peer_and_have_a_sockets_kind() {
    each_rig(async |rig| {
        let listener = rig.connector.listen(rig.any).await.unwrap();
        let address = listener.local_addr();
        assert_eq!(
            io::Error::from(rig.connector.listen(address).await.unwrap_err()).kind(),
            AddrInUse
        );
        let hasty = rig.connector.clone().handshake_timeout(GLANCE);
        assert_like_socket(hasty.connect(address).await.unwrap_err(), TimedOut, address);
        drop(listener);
        let refused = rig.connector.connect_stream(address).await.unwrap_err();
        let source = refused.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.raw_os_error(), Some(libc::ECONNREFUSED));
        assert_like_socket(refused, ConnectionRefused, address);

        let (a, b) = rig.pair().await;
        a.close().await.unwrap();
        assert_like_socket(a.send("").await.unwrap_err(), NotConnected, a.peer_addr());
        assert_like_socket(b.recv().await.unwrap_err(), ConnectionReset, b.peer_addr());
    });
}

#[test]
fn failure_that_ended_the_connection_is_the_source_of_later_errors() {
    each_pair(async |setup, a, _b| {
        let revoked = setup.exposed(8).remote();
        let first = Error::from(a.write("x", revoked).await.unwrap_err());
        let later = a.send("").await.unwrap_err();
        let source = later.source().unwrap().downcast_ref::<Error>().unwrap();
        assert_eq!(source.to_string(), first.to_string());
        assert_like_socket(first, PermissionDenied, a.peer_addr());
        assert_like_socket(later, PermissionDenied, a.peer_addr());
    });
}

//! A relay for an engine's control connections, which can hold their bytes back or end them.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::harness::*;

pub(crate) const TO_OWNER: usize = 0;
pub(crate) const TO_HOLDER: usize = 1;

#[derive(Default)]
pub(crate) struct Proxy {
    is_held: Mutex<[bool; 2]>,
    changed: Condvar,
    streams: Mutex<Vec<TcpStream>>,
}

impl Proxy {
    /// Starts an engine whose tickets lead to a new proxy.
    pub(crate) fn before(builder: EngineBuilder) -> (Engine, Arc<Self>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let engine = builder.advertise(listener.local_addr().unwrap()).build().unwrap();
        let (proxy, address) = (Arc::<Self>::default(), engine.local_addr().unwrap());
        let relay = proxy.clone();
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|it| relay.connect(it, address))
        });
        (engine, proxy)
    }

    fn connect(self: &Arc<Self>, holder: TcpStream, address: SocketAddr) {
        let Ok(owner) = TcpStream::connect(address) else { return };
        for (direction, from, to) in [(TO_OWNER, &holder, &owner), (TO_HOLDER, &owner, &holder)] {
            let (proxy, [mut from, mut to]) =
                (self.clone(), [from, to].map(|it| it.try_clone().unwrap()));
            to.set_nodelay(true).unwrap();
            thread::spawn(move || {
                let (mut buffer, mut len) = ([0; 4096], 1);
                while len > 0 {
                    len = from.read(&mut buffer).unwrap_or(0);
                    drop(
                        proxy.changed.wait_while(proxy.is_held.lock().unwrap(), |it| it[direction]),
                    );
                    let _ = to.write_all(&buffer[..len]);
                }
                to.shutdown(Shutdown::Both)
            });
        }
        self.streams.lock().unwrap().extend([holder, owner]);
    }

    pub(crate) fn hold(&self, direction: usize) {
        self.is_held.lock().unwrap()[direction] = true;
    }

    pub(crate) fn release(&self) {
        *self.is_held.lock().unwrap() = [false; 2];
        self.changed.notify_all();
    }

    /// Ends the present connections, and loses what is held.
    pub(crate) fn sever(&self) {
        self.streams.lock().unwrap().drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
        self.release();
    }
}

//! Runs a [`Shard`] on an executor: one task for each connection, and one that takes the turns.
//!
//! Connections that are readable together all run before the next turn, which is what gathers sends into frames.
//!
//! A producer that does not wait for its answers writes each send by itself, and a wake-up costs ten times what a
//! send does. While a frame is on its way those sends could only wait. So such a connection is *paced*: it is read
//! when the disk wakes the shard anyway.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::OwnedSemaphorePermit;

use crate::engine::Shard;
use crate::net::{Detached, TlsSession};
use crate::remoting::{READ_BYTES_MAX, Remoting};
use crate::runtime::Now;
use crate::runtime::executor::{Alarm, Executor, Listener, Nudge, Socket, spawn};
use crate::state::ConnectionId;

/// How long a stop waits for the disk.
const DRAIN_MAX: Duration = Duration::from_secs(15);

/// A connection that brings this much in one read is worth a wake-up.
const PACED_BYTES_MAX: usize = 32 << 10;
/// The longest that a slow disk keeps a paced connection from being read.
const PACE_MAX: Duration = Duration::from_millis(5);

/// The executor looks at the sockets only when no task can run, and turns and connections can wake each other for
/// seconds. So after this much work the next turn waits for the bell.
const BUSY_MAX: Duration = Duration::from_millis(10);

/// A TLS record cannot be decrypted until it is whole, so reading it byte by byte would save no memory.
const TLS_READ_BYTES_MIN: usize = 4 << 10;

/// A client's connection on its way between the router and a shard, with the bytes that neither has dealt with yet.
pub struct Client {
    pub stream: Detached,
    /// Counts this connection against the limit on connections.
    pub slot: OwnedSemaphorePermit,
    /// The bytes that have still to be written to it.
    pub output: Vec<u8>,
}

/// What the control thread shares with one shard: the connections that it hands over or takes back, and a sign of life.
#[derive(Default)]
pub struct Arrivals {
    /// New connections. Whoever pushes one must ring the shard's bell.
    pub sockets: SegQueue<Client>,
    /// The connections that were open when the shard stopped.
    pub departures: SegQueue<Client>,
    pub nudge: Nudge,
    /// Rises at least once a second while the shard runs. Only the shard writes it.
    pub turns: AtomicU64,
}

/// A socket with its TLS state. The connection's task owns it.
struct ClientSocket {
    socket: Socket,
    tls: Option<TlsSession>,
    is_trickling: bool,
}

/// Owns one shard and the wakers of its tasks. The turn task and the connection tasks share it, on one thread.
struct Driver {
    shard: Shard<Remoting>,
    scratch: Vec<u8>,
    /// What `scratch` decrypts to. With the record that it completes, that can be 16 KiB more than was allowed.
    decrypted: Vec<u8>,
    /// The tasks of the connections.
    tasks: FxHashMap<ConnectionId, Waker>,
    /// Those that filled their read. They go on once the executor has looked at the other sockets.
    yielded: FxHashSet<ConnectionId>,
    /// Those that are read at the next bell, and when the first of them was put off.
    paced: FxHashSet<ConnectionId>,
    paced_since: Instant,
    turn_task: Waker,
}

/// Calls `started` once the executor runs, and returns after the shard has been stopped and has drained.
pub fn run(shard: Shard<Remoting>, arrivals: Arc<Arrivals>, started: impl FnOnce()) -> io::Result<()> {
    Executor::new()?.run(async move {
        let listener = Listener::new(shard.bell().clone())?;
        let (scratch, turn_task) = (vec![0; READ_BYTES_MAX], Waker::noop().clone());
        let driver = Rc::new(RefCell::new(Driver {
            shard,
            scratch,
            decrypted: Vec::new(),
            tasks: FxHashMap::default(),
            yielded: FxHashSet::default(),
            paced: FxHashSet::default(),
            paced_since: Instant::now(),
            turn_task,
        }));
        let (mut rung, mut alarm, mut give_up_at) = (pin!(listener.rung()), Alarm::default(), None);
        let mut busy = Duration::ZERO;
        started();
        poll_fn(|cx| {
            arrivals.nudge.notice(cx);
            let this = &mut *driver.borrow_mut();
            let has_rung = rung.as_mut().poll(cx).is_ready();
            if has_rung {
                busy = Duration::ZERO;
                this.yielded.drain().filter_map(|id| this.tasks.get(&id)).for_each(Waker::wake_by_ref);
                rung.set(listener.rung());
                // The new read must be polled once to be started. If it is done already, we go round again.
                if rung.as_mut().poll(cx).is_ready() {
                    rung.set(listener.rung());
                    cx.waker().wake_by_ref();
                }
            }
            if busy >= BUSY_MAX {
                this.shard.bell().ring();
                return Poll::Pending;
            }
            let now = Now::read();
            this.turn_task.clone_from(cx.waker());
            if has_rung && this.end_pacing() {
                // They go first, so that their sends catch the frame that this turn may seal.
                this.turn_task.wake_by_ref();
                return Poll::Pending;
            }
            while !this.shard.shared().is_stopping()
                && let Some(Client { stream: Detached { socket, tls, input }, slot, .. }) =
                    arrivals.sockets.pop()
            {
                if let (Ok(client), Ok(local)) = (socket.peer_addr(), socket.local_addr()) {
                    let id = this.shard.open(client, local, now.instant);
                    this.tasks.insert(id, Waker::noop().clone());
                    this.shard.handle_input(id, &input, now);
                    let client = ClientSocket { socket: Socket::adopt(socket), tls, is_trickling: false };
                    spawn(serve_connection(driver.clone(), id, client, slot, arrivals.clone()));
                }
            }
            this.shard.turn(now);
            arrivals.turns.store(arrivals.turns.load(Relaxed) + 1, Relaxed);
            busy += now.instant.elapsed();
            if this.shard.has_deferred_work() {
                // The next turn waits for the bell, so the executor looks at the sockets between any two slices.
                busy = BUSY_MAX;
                this.shard.bell().ring();
            }
            let paced_until = (!this.paced.is_empty()).then(|| this.paced_since + PACE_MAX);
            let paced_until = paced_until.filter(|&until| this.shard.is_committing() && now.instant < until);
            if paced_until.is_none() {
                this.end_pacing();
            }
            let is_over = this.shard.shared().is_stopping()
                && (this.shard.is_drained()
                    || now.instant >= *give_up_at.get_or_insert(now.instant + DRAIN_MAX));
            if is_over {
                this.shard.close_all();
            }
            this.shard.drain_woken().filter_map(|id| this.tasks.get(&id)).for_each(Waker::wake_by_ref);
            if is_over && this.tasks.is_empty() {
                return Poll::Ready(Ok(()));
            }
            // Another shard's last answer may be all that this one waits for.
            let deadline =
                give_up_at.map_or(this.shard.poll_deadline(), |_| now.instant + Duration::from_millis(5));
            if alarm.poll_by(cx, paced_until.map_or(deadline, |until| until.min(deadline))).is_ready() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    })
}

async fn serve_connection(
    driver: Rc<RefCell<Driver>>,
    id: ConnectionId,
    mut client: ClientSocket,
    slot: OwnedSemaphorePermit,
    arrivals: Arc<Arrivals>,
) {
    // An error ends a connection just as a close does, and needs no more attention.
    let ended = poll_fn(|cx| driver.borrow_mut().poll_connection(cx, id, &mut client)).await;
    let driver = &mut *driver.borrow_mut();
    driver.tasks.remove(&id);
    if let Some((input, output)) = driver.shard.close(id, Instant::now())
        && let Ok(socket) = ended.and_then(|()| client.socket.release())
    {
        arrivals.departures.push(Client {
            stream: Detached { socket, tls: client.tls, input },
            slot,
            output,
        });
    }
    driver.turn_task.wake_by_ref();
}

impl Driver {
    /// Lets the paced connections read, and tells whether there were any.
    fn end_pacing(&mut self) -> bool {
        let were_any = !self.paced.is_empty();
        self.paced.drain().filter_map(|id| self.tasks.get(&id)).for_each(Waker::wake_by_ref);
        were_any
    }

    fn poll_connection(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        ClientSocket { socket, tls, is_trickling }: &mut ClientSocket,
    ) -> Poll<io::Result<()>> {
        self.tasks.entry(id).and_modify(|task| task.clone_from(cx.waker()));
        loop {
            while let Some(output) = self.shard.output(id)
                && let Poll::Ready(sent) = match tls {
                    Some(session) => {
                        session.poll_write(output, |slices| socket.poll_write(cx, &slices[0]))?
                    }
                    None => socket.poll_write(cx, output)?,
                }
            {
                if self.shard.handle_sent(id, sent, Instant::now()) {
                    self.turn_task.wake_by_ref();
                }
            }
            if self.shard.is_closing(id) {
                return Poll::Ready(Ok(()));
            }
            let allowance = self.shard.read_allowance(id);
            if allowance == 0 || self.yielded.contains(&id) || self.paced.contains(&id) {
                return Poll::Pending;
            }
            let allowance = if tls.is_some() { allowance.max(TLS_READ_BYTES_MIN) } else { allowance };
            let (buffer, may_pace) = (&mut self.scratch[..allowance], self.shard.is_committing());
            let read = if *is_trickling {
                socket.read_now(buffer)?
            } else if let Poll::Ready(count) = socket.poll_read(cx, buffer)? {
                // After a short read the next makes no system call: it waits until the socket is seen readable.
                Some(count)
            } else {
                return Poll::Pending;
            };
            *is_trickling = may_pace
                && self.shard.is_sending(id)
                && read.is_some_and(|count| count < allowance.min(PACED_BYTES_MAX));
            if *is_trickling {
                if self.paced.is_empty() {
                    self.paced_since = Instant::now();
                }
                self.paced.insert(id);
            }
            let Some(count) = read else { continue };
            if count == 0 {
                return Poll::Ready(Ok(()));
            }
            let mut input = &self.scratch[..count];
            if let Some(session) = tls {
                self.decrypted.clear();
                session.decrypt(input, &mut self.decrypted)?;
                input = &self.decrypted;
            }
            self.shard.handle_input(id, input, Now::read());
            self.shard.end_input(Instant::now());
            self.turn_task.wake_by_ref();
            if count == allowance {
                self.yielded.insert(id);
                self.shard.bell().ring();
            }
        }
    }
}

//! A shard's executor, sockets and timer, on `glommio`.
//!
//! `glommio` leaks a task that is cancelled while suspended, so tasks here are detached and end by themselves.
//! Other threads do not rely on its wakers, which can wait behind a busy task; they ring a [`Doorbell`].
//!
//! When its preemption fires just before it starts on the runnable tasks, `glommio` takes it that there were none,
//! and sleeps. So its preemption timer is never allowed to fire, and tasks give way by waiting for the doorbell. It
//! also preempts after a ringful of completions, which only many sockets can bring about: a [`Nudge`] covers that.

use std::future::Future;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::{AsyncRead, AsyncWrite};
use glommio::io::BufferedFile;
use glommio::timer::Timer;
use glommio::{LocalExecutorBuilder, Placement};
use rustix::io::Errno;

use super::doorbell::Doorbell;

const NEVER: Duration = Duration::from_secs(86_400);
const RING_DEPTH: usize = 256;
/// The least that `glommio` takes. File IO has its own rings and buffers, so little memory is ever locked.
const IO_MEMORY_BYTES: usize = 64 << 10;

/// Runs one shard's tasks on the thread that made it.
pub struct Executor(glommio::LocalExecutor);

impl Executor {
    /// An executor for the calling thread.
    pub fn new() -> io::Result<Executor> {
        let builder = LocalExecutorBuilder::new(Placement::Unbound);
        let executor = builder.io_memory(IO_MEMORY_BYTES).ring_depth(RING_DEPTH).preempt_timer(NEVER).make();
        executor.map(Executor).map_err(|error| io::Error::other(error.to_string()))
    }

    pub fn run<T>(&self, future: impl Future<Output = T>) -> T {
        self.0.run(future)
    }
}

/// Queues a task on the current executor. It does not start before the caller yields.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    let queue = glommio::executor().current_task_queue();
    glommio::spawn_local_into(future, queue).expect("the current task queue exists").detach();
}

/// A TCP connection that belongs to the current thread's executor.
pub struct Socket(glommio::net::TcpStream);

impl Socket {
    /// Moves a non-blocking socket onto the current executor.
    pub fn adopt(stream: std::net::TcpStream) -> Socket {
        // SAFETY: `into_raw_fd` gives up ownership of an open socket, which passes to the new stream.
        Socket(unsafe { glommio::net::TcpStream::from_raw_fd(stream.into_raw_fd()) })
    }

    /// Takes the socket off this executor.
    pub fn release(self) -> io::Result<std::net::TcpStream> {
        // SAFETY: `self` keeps the descriptor open for as long as it is borrowed here.
        unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }.try_clone_to_owned().map(Into::into)
    }

    pub fn poll_read(&mut self, cx: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }

    /// Reads what has arrived, if anything, and asks for no wake-up.
    pub fn read_now(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        // SAFETY: `self` keeps the descriptor open for as long as it is borrowed here.
        match rustix::io::read(unsafe { BorrowedFd::borrow_raw(self.0.as_raw_fd()) }, buffer) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            result => Ok(Some(result?)),
        }
    }

    pub fn poll_write(&mut self, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, data)
    }
}

/// Lets an async task wait for a [`Doorbell`].
pub struct Listener {
    doorbell: Arc<Doorbell>,
    eventfd: BufferedFile,
}

impl Listener {
    pub fn new(doorbell: Arc<Doorbell>) -> io::Result<Listener> {
        let copy = doorbell.as_fd().try_clone_to_owned()?;
        // SAFETY: `into_raw_fd` gives up ownership of an open descriptor, which passes to the new file.
        let eventfd = unsafe { BufferedFile::from_raw_fd(copy.into_raw_fd()) };
        Ok(Listener { doorbell, eventfd })
    }

    /// Resolves when the bell has rung. It may also resolve early.
    pub async fn rung(&self) {
        if self.eventfd.read_at(0, 8).await.is_ok() {
            self.doorbell.reset();
        }
    }
}

/// One timer that serves all of a task's deadlines. It is armed again only for an earlier deadline, or after it has
/// fired.
#[derive(Default)]
pub struct Alarm(Option<(Instant, Timer)>);

impl Alarm {
    /// Arranges a wake-up no later than `deadline`. It is ready when that is due, and sometimes before.
    pub fn poll_by(&mut self, cx: &mut Context, deadline: Instant) -> Poll<()> {
        let now = Instant::now();
        match &self.0 {
            Some((armed, _)) if *armed > now && *armed <= deadline => Poll::Pending,
            _ => {
                let mut timer = Timer::new(deadline.saturating_duration_since(now));
                let poll = Pin::new(&mut timer).poll(cx).map(drop);
                self.0 = poll.is_pending().then_some((deadline, timer));
                poll
            }
        }
    }
}

/// Lets another thread wake an executor that may have gone to sleep on runnable tasks.
#[derive(Default)]
pub struct Nudge {
    waker: OnceLock<Waker>,
    /// The wake-ups sent since the task was last polled. They are bounded, because each holds a reference to the task
    /// and `glommio` counts references in 16 bits.
    unseen: AtomicU32,
}

impl Nudge {
    /// An executor with fewer sockets than this needs no nudging.
    pub const SOCKETS: usize = RING_DEPTH / 4;

    /// Call at every poll of one long-lived task.
    pub fn notice(&self, cx: &Context) {
        self.waker.get_or_init(|| cx.waker().clone());
        self.unseen.store(0, Relaxed);
    }

    pub fn send(&self) {
        if self.unseen.fetch_add(1, Relaxed) < 1000
            && let Some(waker) = self.waker.get()
        {
            waker.wake_by_ref();
        }
    }
}

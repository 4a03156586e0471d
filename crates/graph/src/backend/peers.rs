//! Messages between ranks on their hosts, and the failure that ends them all.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::ir::Exchange;

/// How soon a rank that waits notices a failure.
const POLL: Duration = Duration::from_millis(50);
/// A rank stays awake for about a small model's step, to which waking it would add a few percent.
const SPIN: Duration = Duration::from_millis(2);

type Hook = Box<dyn FnOnce(&str) + Send>;

/// Whether the ranks can still work together. After a failure their caches no longer agree, so it is final.
#[derive(Default)]
pub struct Health {
    failure: OnceLock<String>,
    hooks: Mutex<Vec<Hook>>,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |cause| Err(Error::Device(format!("{cause}; start all ranks again"))))
    }

    /// Only the first cause counts.
    pub fn fail(&self, cause: String) {
        let cause = self.failure.get_or_init(|| cause);
        let hooks = std::mem::take(&mut *self.hooks.lock().unwrap_or_else(PoisonError::into_inner));
        hooks.into_iter().for_each(|hook| hook(cause));
    }

    /// `hook` gets the cause, on whichever thread finds it, and must end what would otherwise wait forever.
    pub fn on_failure(&self, hook: impl FnOnce(&str) + Send + 'static) {
        self.hooks.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(hook));
        self.failure.get().inspect(|&cause| self.fail(cause.clone()));
    }

    /// Waits for a message, unless there is a failure first.
    pub fn receive<T>(&self, inbox: &Receiver<T>) -> Result<T> {
        self.check()?;
        if let Some(message) = spin_for(inbox) {
            return Ok(message);
        }
        loop {
            self.check()?;
            match inbox.recv_timeout(POLL) {
                Ok(message) => return Ok(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => self.fail("a rank has ended".into()),
            }
        }
    }
}

/// The next message, if it comes so soon that sleeping would not pay.
pub(crate) fn spin_for<T>(inbox: &Receiver<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < SPIN {
        match inbox.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            received => return received.ok(),
        }
    }
    None
}

/// One rank's view of the others. Messages from one rank to another keep their order.
pub struct Peers {
    pub rank: usize,
    pub count: usize,
    /// Whether all ranks are threads of this process, and so can use each other's addresses.
    pub is_one_process: bool,
    pub health: Arc<Health>,
    deliver: Box<dyn Fn(usize, Vec<u8>) + Send + Sync>,
    inboxes: Vec<Mutex<Receiver<Vec<u8>>>>,
}

/// For each sender, the two ends of a rank's inbox.
pub(crate) type Inboxes = (Vec<Sender<Vec<u8>>>, Vec<Receiver<Vec<u8>>>);

pub(crate) fn inboxes(count: usize) -> Inboxes {
    (0..count).map(|_| channel()).unzip()
}

impl Peers {
    pub(crate) fn new(
        rank: usize,
        is_one_process: bool,
        health: Arc<Health>,
        inboxes: Vec<Receiver<Vec<u8>>>,
        deliver: impl Fn(usize, Vec<u8>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (count, inboxes) = (inboxes.len(), inboxes.into_iter().map(Mutex::new).collect());
        Arc::new(Self { rank, count, is_one_process, health, deliver: Box::new(deliver), inboxes })
    }

    pub fn send(&self, to: usize, bytes: Vec<u8>) {
        (self.deliver)(to, bytes);
    }

    pub fn receive(&self, from: usize) -> Result<Vec<u8>> {
        self.health.receive(&self.inboxes[from].lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Every rank's message, in their order.
    pub fn all_gather(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        (0..self.count).for_each(|to| self.send(to, own.into()));
        (0..self.count).map(|from| self.receive(from)).collect()
    }

    /// The definition of an [`Exchange`] of these values. Sums are added in the ranks' order.
    pub fn exchange(&self, exchange: Exchange, values: &[f32]) -> Result<Vec<f32>> {
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        let floats =
            |bytes: Vec<u8>| Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
        Ok(match exchange {
            Exchange::Send(to) => {
                self.send(to, bytes);
                Vec::new()
            }
            Exchange::Receive(from) => floats(self.receive(from)?),
            Exchange::AllReduce => {
                let add = |sums: Vec<f32>, part: Vec<f32>| {
                    sums.iter().zip(part).map(|(sum, value)| sum + value).collect()
                };
                self.all_gather(&bytes)?.into_iter().map(floats).reduce(add).unwrap_or_default()
            }
        })
    }
}

//! A queue on a stream of CUDA, HIP or Vulkan, with its graphs and its page-locked host memory.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};

use dacapo_graph::Result;
use rayon::prelude::*;

use super::interface::{Call, CommandGraph, MAX_DEVICES, Queue};

/// Uploads wait for the device once this much is under way.
const MAX_STAGED_BYTES: usize = 64 << 20;
/// Growing a pinned buffer waits for the device, so each starts with room for the steps of a loaded server.
const MIN_PINNED_BYTES: usize = 2 << 20;
/// What one thread copies. A single one cannot keep up with the bus while it also faults the file in.
const COPY_BYTES: usize = 256 << 10;

/// A driver's handles of a stream and of an event that belongs to it.
#[derive(Clone, Copy)]
pub struct Stream {
    pub handle: usize,
    pub event: usize,
}

/// A driver's handle of a graph that is ready to be launched.
#[derive(Clone, Copy)]
pub struct GraphExec(pub usize);

#[derive(Clone, Copy)]
pub enum Direction {
    ToDevice,
    ToHost,
    /// The addresses tell.
    Either,
}

/// The calls in which those drivers differ. Only a [`StreamQueue`] makes them,
/// with handles that are live and addresses in allocations that outlive the work.
pub trait Streams: Send {
    fn allocate_pinned(&self, bytes: usize) -> Result<u64>;
    fn free_pinned(&self, address: u64);
    fn create(&self) -> Result<Stream>;
    /// The stream is idle, and none of these is used again.
    fn destroy(&self, stream: Stream, graphs: &[GraphExec]);
    fn copy(&self, stream: Stream, direction: Direction, to: u64, from: u64, bytes: usize) -> Result<()>;
    fn launch(&self, stream: Stream, calls: &[Call]) -> Result<()>;
    fn capture(&self, stream: Stream, calls: &[Call]) -> Result<GraphExec>;
    fn replay(&self, stream: Stream, graph: GraphExec) -> Result<()>;
    /// The event completes once all that the stream holds now is done.
    fn record_event(&self, stream: Stream, event: usize) -> Result<()>;
    /// Later work waits for the event as it was last recorded.
    fn wait_event(&self, stream: Stream, event: usize) -> Result<()>;
    fn synchronize_event(&self, event: usize) -> Result<()>;
    fn finish(&self, stream: Stream) -> Result<()>;
}

/// Held during stream capture, and during calls that synchronise the device, which would break another thread's capture.
/// Each device has its own, since a call that holds it may be waiting for another rank.
pub fn capture_lock(ordinal: usize) -> MutexGuard<'static, ()> {
    static LOCKS: [Mutex<()>; MAX_DEVICES] = [const { Mutex::new(()) }; MAX_DEVICES];
    LOCKS[ordinal % MAX_DEVICES].lock().unwrap_or_else(PoisonError::into_inner)
}

/// Page-locked memory, which the device copies to and from without the host's help.
#[derive(Default)]
struct Pinned {
    address: u64,
    len: usize,
}

impl Pinned {
    /// No copy may be under way.
    fn resize(&mut self, streams: &impl Streams, len: usize) -> Result<()> {
        if self.len > 0 {
            streams.free_pinned(std::mem::take(self).address);
        }
        if len > 0 {
            *self = Self { address: streams.allocate_pinned(len)?, len };
            // SAFETY: the memory is new and of this size, and nothing can borrow it yet.
            unsafe { (self.address as *mut u8).write_bytes(0, len) };
        }
        Ok(())
    }

    /// Makes room for `len` bytes. No copy may be under way.
    fn reserve(&mut self, streams: &impl Streams, len: usize) -> Result<()> {
        if len.max(1) > self.len { self.resize(streams, len.max(MIN_PINNED_BYTES)) } else { Ok(()) }
    }

    /// A download into them must have finished.
    fn bytes(&self, len: usize) -> &[u8] {
        assert!(self.len >= len.max(1));
        // SAFETY: the memory is large enough and initialised. The next copy needs the queue, which this borrows.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, len) }
    }
}

pub struct StreamQueue<S: Streams> {
    streams: S,
    /// Its event marks the end of a download that other work follows.
    main: Stream,
    /// Made for the first copy that runs beside other work. The two streams wait for each other through its event.
    copies: Option<Stream>,
    /// Made for their events, which other queues wait for.
    signals: [Option<Stream>; 2],
    graphs: Vec<GraphExec>,
    outgoing: Pinned,
    /// The bytes of `outgoing` that the device may still be reading.
    staged: usize,
    /// What `outgoing` was until the last download was started. The device has read it once that has ended.
    earlier_outgoing: Pinned,
    incoming: Pinned,
    /// For the download that was started, with its bytes if it has not been awaited.
    later_incoming: Pinned,
    awaited: Option<usize>,
}

impl<S: Streams> StreamQueue<S> {
    pub fn new(streams: S) -> Result<Self> {
        Ok(Self {
            main: streams.create()?,
            streams,
            copies: None,
            signals: [None; 2],
            graphs: Vec::new(),
            outgoing: Pinned::default(),
            staged: 0,
            earlier_outgoing: Pinned::default(),
            incoming: Pinned::default(),
            later_incoming: Pinned::default(),
            awaited: None,
        })
    }

    /// Makes `follower` wait for what `leader` holds now.
    fn order(&self, leader: Stream, follower: Stream, event: usize) -> Result<()> {
        self.streams.record_event(leader, event)?;
        self.streams.wait_event(follower, event)
    }
}

impl<S: Streams> Queue for StreamQueue<S> {
    fn upload(&mut self, mut to: u64, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(MAX_STAGED_BYTES / 8) {
            let wanted = self.staged + piece.len();
            if wanted > self.outgoing.len {
                self.finish()?;
                if self.outgoing.len < MAX_STAGED_BYTES {
                    self.outgoing.reserve(&self.streams, (4 * wanted).min(MAX_STAGED_BYTES))?;
                }
            }
            let from = self.outgoing.address + self.staged as u64;
            // SAFETY: the range lies within `outgoing`, past all that the device may be reading.
            let room = unsafe { std::slice::from_raw_parts_mut(from as *mut u8, piece.len()) };
            if piece.len() <= COPY_BYTES {
                room.copy_from_slice(piece);
            } else {
                room.par_chunks_mut(COPY_BYTES)
                    .zip(piece.par_chunks(COPY_BYTES))
                    .for_each(|(to, from)| to.copy_from_slice(from));
            }
            self.streams.copy(self.main, Direction::ToDevice, to, from, piece.len())?;
            self.staged += piece.len();
            to += piece.len() as u64;
        }
        Ok(())
    }

    fn launch(&mut self, calls: &[Call]) -> Result<()> {
        self.streams.launch(self.main, calls)
    }

    fn record(&mut self, calls: &[Call]) -> Result<CommandGraph> {
        self.graphs.push(self.streams.capture(self.main, calls)?);
        Ok(CommandGraph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: CommandGraph) -> Result<()> {
        self.streams.replay(self.main, self.graphs[graph.0])
    }

    fn download(&mut self, from: u64, bytes: usize) -> Result<&[u8]> {
        self.incoming.reserve(&self.streams, bytes)?;
        if bytes > 0 {
            self.streams.copy(self.main, Direction::ToHost, self.incoming.address, from, bytes)?;
        }
        self.finish()?;
        Ok(self.incoming.bytes(bytes))
    }

    fn start_download(&mut self, ranges: &[(u64, usize)]) -> Result<()> {
        assert!(self.awaited.is_none(), "the download before was not awaited");
        let total = ranges.iter().map(|&(_, bytes)| bytes).sum();
        self.later_incoming.reserve(&self.streams, total)?;
        let mut to = self.later_incoming.address;
        for &(from, bytes) in ranges {
            self.streams.copy(self.main, Direction::ToHost, to, from, bytes)?;
            to += bytes as u64;
        }
        self.streams.record_event(self.main, self.main.event)?;
        // The stream may never be idle, so two buffers take turns. The earlier one's uploads preceded the last download.
        std::mem::swap(&mut self.outgoing, &mut self.earlier_outgoing);
        (self.staged, self.awaited) = (0, Some(total));
        // Pinning takes a millisecond, which would otherwise fall into the step after a warm-up.
        self.outgoing.reserve(&self.streams, 0)
    }

    fn await_download(&mut self) -> Result<&[u8]> {
        let bytes = self.awaited.take().expect("a download was started");
        self.streams.synchronize_event(self.main.event)?;
        Ok(self.later_incoming.bytes(bytes))
    }

    fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.streams.copy(self.main, Direction::Either, to, from, bytes)
    }

    fn copy_async(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        let copies = match self.copies {
            Some(copies) => copies,
            None => *self.copies.insert(self.streams.create()?),
        };
        self.order(self.main, copies, copies.event)?;
        self.streams.copy(copies, Direction::Either, to, from, bytes)
    }

    fn join_copies(&mut self) -> Result<()> {
        self.copies.map_or(Ok(()), |copies| self.order(copies, self.main, copies.event))
    }

    fn signal(&mut self, slot: usize) -> Result<u64> {
        let Stream { event, .. } = match self.signals[slot] {
            Some(signal) => signal,
            None => *self.signals[slot].insert(self.streams.create()?),
        };
        self.streams.record_event(self.main, event).map(|()| event as u64)
    }

    fn await_signal(&mut self, signal: u64) -> Result<()> {
        self.streams.wait_event(self.main, signal as usize)
    }

    fn finish(&mut self) -> Result<()> {
        self.streams.finish(self.main)?;
        self.staged = 0;
        Ok(())
    }
}

impl<S: Streams> Drop for StreamQueue<S> {
    fn drop(&mut self) {
        // After a failure the context is lost, and with it all that would be freed here.
        if self.join_copies().and_then(|()| self.finish()).is_err() {
            return;
        }
        for pinned in
            [&mut self.outgoing, &mut self.earlier_outgoing, &mut self.incoming, &mut self.later_incoming]
        {
            drop(pinned.resize(&self.streams, 0));
        }
        self.streams.destroy(self.main, &self.graphs);
        self.signals
            .into_iter()
            .chain([self.copies])
            .flatten()
            .for_each(|stream| self.streams.destroy(stream, &[]));
    }
}

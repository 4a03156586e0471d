//! A persistent thread pool with work stealing.
//!
//! A job's items are partitioned evenly. Each thread starts on its own partition, so that it reads memory
//! sequentially and gets the same rows in consecutive stages. It then steals from the ends of the others'.
//!
//! A job ends when its items are done, without a barrier for all threads. So a thread that the system has
//! descheduled delays the job only if it has claimed an item.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

use crossbeam_utils::CachePadded;

/// A waiting thread first spins for this long, which covers the gap between two stages of a decode step.
const SPIN: Duration = Duration::from_micros(30);
/// It then yields until this much time has passed, which covers the sampling between two steps. Then it sleeps.
const YIELD: Duration = Duration::from_micros(1000);

type Work<'a> = &'a (dyn Fn(Range<usize>, usize) + Sync);

/// A thread's partition of a job: the range of its unclaimed items, with the end in the high 32 bits.
#[derive(Default)]
struct Partition(AtomicU64);

impl Partition {
    fn pack(items: Range<usize>) -> u64 {
        items.start as u64 | (items.end as u64) << 32
    }

    fn unpack(bits: u64) -> Range<usize> {
        bits as u32 as usize..(bits >> 32) as usize
    }

    fn is_empty(&self) -> bool {
        Self::unpack(self.0.load(SeqCst)).is_empty()
    }

    /// Claims a quarter of what is left: the owner from the front, and a stealing thread from the back. Large early
    /// claims keep the overhead low, and small late ones balance the load.
    fn claim(&self, own: bool) -> Option<Range<usize>> {
        let split = |bits: u64| {
            let Range { start, end } = Self::unpack(bits);
            let count = (end - start).div_ceil(4);
            if own {
                (start..start + count, start + count..end)
            } else {
                (end - count..end, start..end - count)
            }
        };
        let rest = |bits: u64| {
            Some(split(bits)).filter(|(taken, _)| !taken.is_empty()).map(|(_, rest)| Self::pack(rest))
        };
        self.0.fetch_update(Acquire, Relaxed, rest).ok().map(|bits| split(bits).0)
    }
}

/// Where threads sleep until a condition holds.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// `ready` must read, and whoever makes it true must write or fence, with `SeqCst`.
    fn wait(&self, spin: Duration, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !ready() {
            let waited = start.elapsed();
            if waited < spin {
                hint::spin_loop();
            } else if waited < YIELD {
                thread::yield_now();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
                if !ready() {
                    drop(self.changed.wait(guard));
                }
                self.sleepers.fetch_sub(1, SeqCst);
                // Even if others took the work that this thread was woken for, more is likely to follow.
                return;
            }
        }
    }

    fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}

#[derive(Default)]
struct Shared {
    /// How long a waiting thread spins.
    spin: Duration,
    job: CachePadded<AtomicPtr<Work<'static>>>,
    partitions: Vec<CachePadded<Partition>>,
    unfinished: CachePadded<AtomicUsize>,
    posted: Signal,
    finished: Signal,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl Shared {
    fn work(&self, thread: usize) {
        let (earlier, own_and_later) = self.partitions.split_at(thread);
        for (distance, partition) in own_and_later.iter().chain(earlier).enumerate() {
            let mut done = 0;
            while let Some(items) = partition.claim(distance == 0) {
                // SAFETY: the job was stored before its items were, and `ThreadPool::run` keeps it alive until
                // they are all finished, which those just claimed are not.
                let work = unsafe { *self.job.load(Acquire) };
                done += items.len();
                if catch_unwind(AssertUnwindSafe(|| work(items, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
            }
            if done > 0 && self.unfinished.fetch_sub(done, SeqCst) == done {
                return self.finished.notify();
            }
        }
    }

    fn serve(&self, thread: usize) {
        while !self.closing.load(SeqCst) {
            self.posted.wait(self.spin, || !self.partitions[thread].is_empty() || self.closing.load(SeqCst));
            self.work(thread);
        }
    }
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Executors that share the pool take turns, job by job.
    turn: Mutex<()>,
}

impl ThreadPool {
    /// The caller of [`Self::run`] is one of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        // With more threads than processors, spinning could keep the awaited thread off its processor.
        let crowded = thread::available_parallelism().is_ok_and(|processors| threads > processors.get());
        let spin = if crowded { Duration::ZERO } else { SPIN };
        let partitions = (0..threads).map(|_| CachePadded::default()).collect();
        let shared = Arc::new(Shared { spin, partitions, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()) };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("dacapo-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.partitions.len()
    }

    /// Calls `work(range, thread)` with ranges that cover `0..items` once. Calls that overlap in
    /// time have different `thread`s, all below [`Self::threads`].
    pub fn run(&self, items: usize, work: Work<'_>) {
        if items <= 1 || self.workers.is_empty() {
            return work(0..items, 0);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        assert!(u32::try_from(items).is_ok(), "a job has too many items");
        let shared = &*self.shared;
        shared.job.store(ptr::from_ref(&work).cast_mut().cast(), Release);
        shared.unfinished.store(items, Relaxed);
        let start = |thread: usize| (items * thread).div_ceil(self.threads());
        for (thread, partition) in shared.partitions.iter().enumerate() {
            partition.0.store(Partition::pack(start(thread)..start(thread + 1)), Release);
        }
        fence(SeqCst);
        shared.posted.notify();
        shared.work(0);
        let finished = || shared.unfinished.load(SeqCst) == 0;
        while !finished() {
            shared.finished.wait(shared.spin, finished);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.posted.notify();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_whether_workers_are_awake_or_asleep() {
        let pool = ThreadPool::new(5).unwrap();
        for items in 0..300 {
            let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            let pause = if items % 50 == 0 { 2 * YIELD } else { Duration::ZERO };
            thread::sleep(pause);
            pool.run(items, &|range, _| {
                thread::sleep(pause);
                runs[range].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
            });
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{items} items");
        }
    }

    #[test]
    fn others_steal_the_work_of_a_stalled_thread() {
        let (pool, done) = (ThreadPool::new(2).unwrap(), AtomicUsize::new(0));
        pool.run(64, &|range, _| {
            // Whoever has the first item holds on until all that it has not claimed are done.
            let stalled = range.start == 0;
            done.fetch_add(range.len(), SeqCst);
            let start = Instant::now();
            while stalled && done.load(SeqCst) < 64 {
                assert!(start.elapsed() < Duration::from_secs(60));
                thread::sleep(SPIN);
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = ThreadPool::new(3).unwrap();
        let failing = || pool.run(64, &|range, _| assert!(!range.contains(&40)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let done = AtomicUsize::new(0);
        pool.run(64, &|range, _| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), 64);
    }
}

//! Persistent threads that share out numbered items of work.
//!
//! A job ends when its items are done, not when every thread has turned up, so a thread that the
//! system has taken off its core delays nobody unless it holds an item.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

/// A waiting thread first spins, which covers the gap between two stages of a decode step.
const SPIN: Duration = Duration::from_micros(30);
/// Then it offers its core to others, which covers the sampling between two steps. Then it sleeps.
const YIELD: Duration = Duration::from_micros(1000);

struct Job<'a> {
    items: usize,
    work: &'a (dyn Fn(Range<usize>, usize) + Sync),
}

/// Keeps a counter out of its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// Where threads sleep until a condition holds.
#[derive(Default)]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    /// `ready` must read, and whoever makes it true must write, with `SeqCst`.
    fn wait(&self, ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !ready() {
            let waited = start.elapsed();
            if waited < SPIN {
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
    threads: usize,
    job: AtomicPtr<Job<'static>>,
    unclaimed: Counter,
    unfinished: Counter,
    posted: Signal,
    finished: Signal,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl Shared {
    /// Claims shrink as the job runs out: long runs stream well, and short ones even out the end.
    fn work(&self, thread: usize) {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        while let Ok(left) = self.unclaimed.0.fetch_update(Acquire, Relaxed, claim) {
            // SAFETY: the job was stored before its items were, and `Pool::run` keeps it alive until
            // they are all finished, which those just claimed are not.
            let job = unsafe { &*self.job.load(Acquire) };
            let (start, count) = (job.items - left, share(left));
            if catch_unwind(AssertUnwindSafe(|| (job.work)(start..start + count, thread))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            if self.unfinished.0.fetch_sub(count, SeqCst) == count {
                self.finished.notify();
            }
        }
    }

    fn serve(&self, thread: usize) {
        while !self.closing.load(SeqCst) {
            self.posted.wait(|| self.unclaimed.0.load(SeqCst) > 0 || self.closing.load(SeqCst));
            self.work(thread);
        }
    }
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Executors that share the pool take turns, job by job.
    turn: Mutex<()>,
}

impl Pool {
    /// The caller of [`Self::run`] is one of the `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Arc::new(Shared { threads, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), turn: Mutex::new(()) };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("dacapo-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.threads
    }

    /// Calls `work(range, thread)` with ranges that cover `0..items` once. Calls that overlap in
    /// time have different `thread`s, all below [`Self::threads`].
    pub fn run(&self, items: usize, work: &(dyn Fn(Range<usize>, usize) + Sync)) {
        if items <= 1 || self.workers.is_empty() {
            return work(0..items, 0);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, job) = (&*self.shared, Job { items, work });
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Release);
        shared.unfinished.0.store(items, Relaxed);
        shared.unclaimed.0.store(items, SeqCst);
        shared.posted.notify();
        shared.work(0);
        let finished = || shared.unfinished.0.load(SeqCst) == 0;
        while !finished() {
            shared.finished.wait(finished);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Drop for Pool {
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
        let pool = Pool::new(5).unwrap();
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
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(3).unwrap();
        let failing = || pool.run(64, &|range, _| assert!(!range.contains(&40)));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let done = AtomicUsize::new(0);
        pool.run(64, &|range, _| _ = done.fetch_add(range.len(), Relaxed));
        assert_eq!(done.into_inner(), 64);
    }
}

//! Runs steps: memory is reserved and the plan built once, and a step allocates nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dacapo_graph::{Counters, Executor, Graph, Limits, Resident, Result, Step, Task};

use crate::kernels::attention::AttentionNeeds;
use crate::kernels::dispatch::{Kernels, WorkLists};
use crate::kernels::frame::{Frame, Memory, RowInfo};
use crate::kernels::stage::Stage;
use crate::layout::kv_cache::CacheLayout;
use crate::layout::weights::{WeightLayout, Weights};
use crate::plan::Plan;
use crate::sys::pool::ThreadPool;
use crate::sys::region::{CACHE_LINE, Region};

const WORD: usize = size_of::<f32>();

pub struct Model {
    pub kernels: Arc<dyn Kernels>,
    pub pool: Arc<ThreadPool>,
    pub graph: Arc<Graph>,
    pub weights: Weights,
}

/// An executor's plan and sizes, before anything is reserved.
pub struct Blueprint {
    plan: Plan,
    layout: CacheLayout,
    threads: usize,
    thread_words: usize,
    partial_words: usize,
}

impl Blueprint {
    pub fn new(graph: &Graph, weights: &WeightLayout, limits: &Limits, threads: usize) -> Self {
        let plan = Plan::new(graph, weights, limits);
        let attention = AttentionNeeds::of(graph, limits);
        Self {
            thread_words: plan.thread_words.max(attention.thread_words).next_multiple_of(CACHE_LINE),
            partial_words: attention.partial_words,
            layout: CacheLayout::of(graph, limits),
            plan,
            threads,
        }
    }

    pub fn cache_bytes(&self) -> usize {
        self.layout.cache_bytes.saturating_add(self.layout.state_bytes)
    }

    pub fn scratch_bytes(&self) -> usize {
        let words =
            self.plan.arena_words.saturating_add(self.threads * self.thread_words + self.partial_words);
        words.saturating_mul(WORD)
    }
}

impl Resident for Model {
    fn executor(self: Arc<Self>, limits: Limits) -> Result<Box<dyn Executor>> {
        let Blueprint { plan, layout, threads, thread_words, partial_words } =
            Blueprint::new(&self.graph, &self.weights.layout, &limits, self.pool.threads());
        let memory = Memory {
            arena: Region::new(plan.arena_words.saturating_mul(WORD))?,
            scratch: Region::new(threads * thread_words * WORD)?,
            thread_words,
            partials: Region::new(partial_words * WORD)?,
            partial_words,
            caches: Region::new(layout.cache_bytes)?,
            states: Region::new(layout.state_bytes)?,
            layout,
        };
        Ok(Box::new(CpuExecutor {
            lists: WorkLists::new(&self.graph, &plan.stages, &limits),
            tokens: Vec::with_capacity(limits.tokens),
            outputs: Vec::with_capacity(limits.outputs),
            model: self,
            limits,
            plan,
            memory,
            steps: 0,
        }))
    }
}

struct CpuExecutor {
    model: Arc<Model>,
    limits: Limits,
    plan: Plan,
    memory: Memory,
    lists: WorkLists,
    tokens: Vec<RowInfo>,
    outputs: Vec<RowInfo>,
    steps: u64,
}

impl CpuExecutor {
    /// Runs a valid step, and calls `finished` with the index of each stage that had rows.
    fn execute(&mut self, step: Step<'_>, offloaded_input: &[f32], mut finished: impl FnMut(usize)) {
        self.tokens.clear();
        self.outputs.clear();
        for (index, span) in step.spans.iter().enumerate() {
            for (position, &token) in (span.position..).zip(span.tokens) {
                self.tokens.push(RowInfo { span: index, position, token, token_row: self.tokens.len() });
            }
            self.outputs.extend_from_slice(&self.tokens[self.tokens.len() - span.outputs..]);
        }
        let Model { kernels, pool, graph, weights } = &*self.model;
        let frame = Frame {
            graph,
            weights,
            memory: &self.memory,
            pool,
            spans: step.spans,
            tokens: &self.tokens,
            outputs: &self.outputs,
            offloaded_input,
            deterministic: self.limits.deterministic,
        };
        for (index, stage) in self.plan.stages.iter().enumerate() {
            if !frame.row_infos(stage.rows).is_empty() {
                kernels.run(&frame, stage, &mut self.lists);
                finished(index);
            }
        }
        self.steps += 1;
    }
}

impl Executor for CpuExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.run_on(step, &[])
    }

    fn run_on(&mut self, step: Step<'_>, input: &[f32]) -> Result<&[f32]> {
        step.validate(&self.model.graph, &self.limits)?;
        self.execute(step, input, |_| {});
        let logits = self.plan.logits;
        // SAFETY: only a step writes the arena, and none can start while the result borrows `self`.
        Ok(unsafe { self.memory.arena.get(logits.start, step.outputs() * logits.width) })
    }

    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        step.validate(&self.model.graph, &self.limits)?;
        let mut times = vec![Duration::ZERO; self.plan.stages.len()];
        for _ in 0..repeats {
            let mut since = Instant::now();
            self.execute(step, &[], |stage| {
                let now = Instant::now();
                times[stage] += now - std::mem::replace(&mut since, now);
            });
        }
        let task = |(stage, time): (&Stage, Duration)| Task {
            time: (repeats > 0).then(|| time.div_f64(repeats as f64)),
            ..stage.describe(&self.model.graph, step)
        };
        Ok(self.plan.stages.iter().zip(times).map(task).collect())
    }

    fn counters(&self) -> Counters {
        Counters { steps: self.steps, plans_built: 1, graph_launches: 0 }
    }

    fn claim_memory(&mut self) {
        let Memory { arena, scratch, partials, caches, states, .. } = &mut self.memory;
        [arena, scratch, partials, caches, states].into_iter().for_each(Region::prefault);
    }
}

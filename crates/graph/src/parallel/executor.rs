//! Runs each step on all ranks. Only rank 0 has logits, a sampler and a draft head.

use std::sync::Arc;

use super::request::{OwnedStep, Reply, Request};
use super::shards::Shards;
use crate::backend::{AsyncExecutor, CacheAccess, CachePart, Counters, Executor, Forwarded, Resident, Task};
use crate::error::{Error, Result};
use crate::ir::{Entry, OpClass};
use crate::sampling::{Reading, Readout, Sampled};
use crate::step::{Limits, Rewind, Step};

/// A prompt may have this many micro-batches under way for each rank, so that every stage of a pipeline has work.
const STEPS_IN_FLIGHT: usize = 2;

pub struct Loaded {
    pub own: Arc<dyn Resident>,
    pub shards: Shards,
}

impl Resident for Loaded {
    fn executor(self: Arc<Self>, limits: Limits) -> Result<Box<dyn Executor>> {
        let (leader, graph) = (&self.shards.leader, self.shards.id);
        let (id, turn) = (leader.new_id(), leader.turn());
        let start = |_| Request::Start { graph, executor: id, limits: limits.clone() };
        let started = turn.ask(start, || self.own.clone().executor(limits.clone()));
        let (own, _) = started.inspect_err(|_| turn.tell(|_| Some(Request::Drop(id))))?;
        drop(turn);
        let (deferred, readings) = (None, Vec::new());
        Ok(Box::new(GroupExecutor {
            own,
            model: self,
            id,
            limits,
            deferred,
            readings,
            reading: None,
            unawaited: 0,
            rewindable: 0,
        }))
    }
}

struct GroupExecutor {
    own: Box<dyn Executor>,
    model: Arc<Loaded>,
    id: u64,
    limits: Limits,
    /// A step that waits for tokens, which every rank must be told.
    deferred: Option<(OwnedStep, Vec<Forwarded>)>,
    /// Those of the last read, each with a copy of its logits.
    readings: Vec<(Reading<'static>, Vec<f32>)>,
    /// Set from a read until its wait, to whether the device was asked.
    reading: Option<bool>,
    /// The steps since the device was last waited for.
    unawaited: usize,
    /// The tokens of the last step, if it can be rewound.
    rewindable: usize,
}

impl GroupExecutor {
    fn check(&self, entry: Entry, step: Step<'_>) -> Result<()> {
        self.check_order()?;
        step.validate_for(entry, &self.model.shards.ranks[0].graph, &self.limits)
    }

    fn check_order(&self) -> Result<()> {
        self.model.shards.leader.peers.health.check()?;
        self.deferred
            .as_ref()
            .map_or(Ok(()), |_| Err(Error::Step("the step before it waits for its tokens".into())))
    }

    fn device(&mut self) -> &mut dyn AsyncExecutor {
        self.own.asynchronous().expect("it was asked before")
    }

    fn start(&mut self, mut step: OwnedStep, forwarded: &[Forwarded]) -> Result<()> {
        for &Forwarded { row, span } in forwarded {
            if let Some(Sampled::Token(token)) =
                self.readings.get(row).and_then(|(reading, _)| reading.sampled)
            {
                step.replace_last_token(span, token);
            }
        }
        let (model, step) = (self.model.clone(), Arc::new(step));
        let turn = model.shards.leader.turn();
        turn.tell(|_| Some(Request::Submit { executor: self.id, step: step.clone() }));
        let step = Step { spans: &step.spans() };
        self.rewindable = if self.limits.can_rewind(step) { step.tokens() } else { 0 };
        turn.in_step(self.device().submit(step, &[]))
    }
}

impl Drop for GroupExecutor {
    fn drop(&mut self) {
        let turn = self.model.shards.leader.turn();
        // A rank may be about to wait for another's signal, which ends with its executor. So all catch up first.
        drop(turn.ask(|_| Request::Describe, || Ok(())));
        turn.tell(|_| Some(Request::Drop(self.id)));
    }
}

impl Executor for GroupExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.check(Entry::Model, step)?;
        let (turn, owned) = (self.model.shards.leader.turn(), Arc::new(OwnedStep::new(step)));
        turn.tell(|_| Some(Request::Submit { executor: self.id, step: owned.clone() }));
        self.rewindable = if self.limits.can_rewind(step) { step.tokens() } else { 0 };
        turn.in_step(self.own.run(step))
    }

    fn run_entry(&mut self, entry: Entry, step: Step<'_>) -> Result<&[f32]> {
        if entry == Entry::Model {
            return self.run(step);
        }
        self.check(entry, step)?;
        self.rewindable = 0;
        self.own.run_entry(entry, step)
    }

    fn rewind(&mut self, spans: &[Rewind]) -> Result<()> {
        self.check_order()?;
        Rewind::validate(spans, self.rewindable, &self.limits)?;
        let Shards { leader, ranks, .. } = &self.model.shards;
        let recurs = |rank: usize| {
            ranks[rank].graph.nodes.iter().any(|node| matches!(node.op.class(), OpClass::Recurrence(_)))
        };
        let turn = leader.turn();
        turn.tell(|rank| recurs(rank).then(|| Request::Rewind { executor: self.id, spans: spans.into() }));
        turn.in_step(if recurs(0) { self.own.rewind(spans) } else { Ok(()) })
    }

    fn asynchronous(&mut self) -> Option<&mut dyn AsyncExecutor> {
        self.own.asynchronous().is_some().then_some(self)
    }

    fn cache_access(&mut self) -> Option<&mut dyn CacheAccess> {
        self.own.cache_access().is_some().then_some(self)
    }

    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        match repeats {
            0 => self.own.profile(step, 0),
            _ => {
                Err(Error::Unsupported("kernels are timed on one device only; name one with --device".into()))
            }
        }
    }

    fn counters(&self) -> Counters {
        self.own.counters()
    }
}

impl AsyncExecutor for GroupExecutor {
    fn runs_ahead(&self) -> bool {
        self.model.shards.ranks[0].host.is_none()
    }

    fn prepare(&mut self, step: Step<'_>) -> Result<()> {
        self.check(Entry::Model, step)?;
        let (model, owned) = (self.model.clone(), Arc::new(OwnedStep::new(step)));
        let turn = model.shards.leader.turn();
        turn.tell(|_| Some(Request::Prepare { executor: self.id, step: owned.clone() }));
        turn.in_step(self.device().prepare(step))
    }

    fn submit_entry(&mut self, entry: Entry, step: Step<'_>, forwarded: &[Forwarded]) -> Result<()> {
        self.check(entry, step)?;
        if entry == Entry::DraftHead {
            self.rewindable = 0;
            return self.device().submit_entry(entry, step, forwarded);
        }
        forwarded
            .iter()
            .try_for_each(|forwarded| forwarded.validate(step, |row| row < self.limits.outputs))?;
        if self.reading.is_some() && !forwarded.is_empty() {
            self.deferred = Some((OwnedStep::new(step), forwarded.into()));
            return Ok(());
        }
        self.start(OwnedStep::new(step), forwarded)
    }

    fn read(&mut self, readouts: &[Readout]) -> Result<()> {
        self.check_order()?;
        let is_asked =
            !readouts.is_empty() || self.unawaited >= STEPS_IN_FLIGHT * self.model.shards.ranks.len();
        if is_asked {
            self.device().read(readouts)?;
        }
        (self.reading, self.unawaited) = (Some(is_asked), if is_asked { 0 } else { self.unawaited + 1 });
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Reading<'_>>> {
        let deferred = self.deferred.take();
        let own = |Reading { sampled, scores, logits }: Reading<'_>| {
            (Reading { sampled, scores, logits: &[] }, logits.to_vec())
        };
        let readings = match self.reading.take() {
            Some(false) => Ok(Vec::new()),
            _ => self.device().wait().map(|readings| readings.into_iter().map(own).collect()),
        };
        // A rank that has failed leaves anything in the logits.
        self.readings = self.model.shards.leader.peers.health.check().and(readings)?;
        if let Some((step, forwarded)) = deferred {
            self.start(step, &forwarded)?;
        }
        Ok(self.readings.iter().map(|(reading, logits)| Reading { logits, ..reading.clone() }).collect())
    }
}

/// A part's bytes are those of each rank in turn, each after their length.
impl CacheAccess for GroupExecutor {
    fn layout(&mut self) -> String {
        let own = self.own.cache_access().expect("it was asked before").layout();
        format!("{own} on ranks with {:?}", self.model.shards.cache_sizes())
    }

    fn read(&mut self, part: CachePart) -> Result<Vec<u8>> {
        self.check_order()?;
        let own = || self.own.cache_access().expect("it was asked before").read(part);
        let (own, replies) =
            self.model.shards.leader.turn().ask(|_| Request::Read { executor: self.id, part }, own)?;
        let others =
            replies.into_iter().map(|reply| if let Reply::Bytes(bytes) = reply { bytes } else { Vec::new() });
        let with_length = |bytes: Vec<u8>| [&(bytes.len() as u64).to_le_bytes(), &bytes[..]].concat();
        Ok(Vec::from_iter([own].into_iter().chain(others).map(with_length)).concat())
    }

    fn write(&mut self, part: CachePart, mut bytes: &[u8]) -> Result<()> {
        self.check_order()?;
        let next = |_| {
            let (len, rest) = bytes.split_first_chunk()?;
            let own;
            (own, bytes) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
            Some(own)
        };
        let by_rank: Option<Vec<_>> = self.model.shards.ranks.iter().map(next).collect();
        let by_rank = by_rank
            .filter(|_| bytes.is_empty())
            .ok_or_else(|| Error::Step(format!("{part:?} has other ranks' bytes")))?;
        let request = |rank: usize| Request::Write { executor: self.id, part, bytes: by_rank[rank].into() };
        let own = || self.own.cache_access().expect("it was asked before").write(part, by_rank[0]);
        self.model.shards.leader.turn().ask(request, own).map(drop)
    }
}

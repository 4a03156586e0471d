//! A rank other than 0, which does what it is asked, in order.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use dacapo_gguf::Gguf;

use super::part::Part;
use super::request::{Description, Reply, Request};
use crate::backend::{Backend, CacheAccess, Executor, Peers, Resident, spin_for};
use crate::error::{Error, Result};
use crate::step::Step;

pub struct Follower {
    backend: Arc<dyn Backend>,
    peers: Arc<Peers>,
    /// In a process of its own, where its weights are.
    file: Option<Gguf>,
    executors: HashMap<u64, Box<dyn Executor>>,
    residents: HashMap<u64, Arc<dyn Resident>>,
    graphs: HashMap<u64, Part>,
}

pub fn describe(backend: &dyn Backend) -> Description {
    let (name, free) = (backend.device().name, backend.free_memory());
    Description { name, free, committed: backend.committed_bytes(), driver: backend.driver_bytes() }
}

impl Follower {
    pub fn new(backend: Arc<dyn Backend>, peers: Arc<Peers>, file: Option<Gguf>) -> Self {
        Self {
            backend,
            peers,
            file,
            executors: HashMap::new(),
            residents: HashMap::new(),
            graphs: HashMap::new(),
        }
    }

    /// Returns when there are no more requests, or after a failure.
    pub fn serve(mut self, requests: Receiver<Request>, reply: impl Fn(Reply)) -> Result<()> {
        while let Some(request) = spin_for(&requests).or_else(|| requests.recv().ok()) {
            self.peers.health.check()?;
            let has_reply = matches!(
                request,
                Request::Describe
                    | Request::Needs { .. }
                    | Request::Load { .. }
                    | Request::Start { .. }
                    | Request::Read { .. }
                    | Request::Write { .. }
            );
            // The others would otherwise wait for this rank forever.
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.run(request)));
            let rank = self.peers.rank;
            match outcome {
                Ok(outcome) if has_reply => {
                    reply(outcome.unwrap_or_else(|error| Reply::Refused(error.to_string())))
                }
                Ok(Ok(_)) => {}
                Ok(Err(error)) => self.peers.health.fail(format!("rank {rank} has failed: {error}")),
                Err(_) => self.peers.health.fail(format!("rank {rank} has panicked")),
            }
        }
        self.peers.health.check()
    }

    fn run(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Describe => return Ok(Reply::Device(describe(&*self.backend))),
            Request::Needs { graph, limits } => {
                return find(&mut self.graphs, graph)?.needs(&*self.backend, &limits).map(Reply::Needs);
            }
            Request::Read { executor, part } => return self.caches(executor)?.read(part).map(Reply::Bytes),
            Request::Write { executor, part, bytes } => self.caches(executor)?.write(part, &bytes)?,
            Request::Take { graph, part } => drop(self.graphs.insert(graph, part)),
            Request::Receive { graph, nodes } => {
                let file = self.file.as_ref().expect("only a process of its own is sent a graph");
                self.graphs.insert(graph, Part::new(nodes.open(file)?, &Default::default(), false));
            }
            Request::Load { graph } => {
                let resident = find(&mut self.graphs, graph)?.load(&*self.backend, self.peers.clone())?;
                self.residents.insert(graph, resident);
            }
            Request::Start { graph, executor, limits } => {
                self.executors.insert(executor, find(&mut self.residents, graph)?.clone().executor(limits)?);
            }
            Request::Prepare { executor, step } => {
                let device = find(&mut self.executors, executor)?.asynchronous();
                device.map(|device| device.prepare(Step { spans: &step.spans() })).transpose()?;
            }
            Request::Submit { executor, step } => {
                let (executor, step) = (find(&mut self.executors, executor)?, Step { spans: &step.spans() });
                match executor.asynchronous() {
                    Some(device) => device.submit(step, &[])?,
                    None => drop(executor.run(step)?),
                }
            }
            Request::Rewind { executor, spans } => find(&mut self.executors, executor)?.rewind(&spans)?,
            Request::Drop(id) => {
                drop((self.executors.remove(&id), self.residents.remove(&id), self.graphs.remove(&id)))
            }
        }
        Ok(Reply::Done)
    }

    fn caches(&mut self, executor: u64) -> Result<&mut dyn CacheAccess> {
        let access = find(&mut self.executors, executor)?.cache_access();
        access.ok_or_else(|| Error::Unsupported("this device cannot copy its cache".into()))
    }
}

fn find<T>(all: &mut HashMap<u64, T>, id: u64) -> Result<&mut T> {
    all.get_mut(&id).ok_or_else(|| Error::Step(format!("rank 0 names {id}, which it has not made")))
}

//! A GPU as one of several ranks.

use std::sync::Arc;

use dacapo_graph::{Error, Exchange, Graph, Op, Peers, Result};

use crate::driver::{Call, Collective, Communicator, Device, Queue};

pub struct Rank {
    pub peers: Arc<Peers>,
    /// A pipeline within one process needs none.
    communicator: Option<Arc<dyn Communicator>>,
    /// Whether the order in which NCCL adds the ranks' sums, which depends on a step's size, can change their bits.
    pub order_matters: bool,
}

impl Rank {
    /// All ranks call this at the same time.
    pub fn connect(device: &Device, graph: &Graph, peers: Arc<Peers>) -> Result<Self> {
        let reduces = graph.nodes.iter().any(|node| node.op == Op::Exchange(Exchange::AllReduce));
        let communicator =
            (reduces || !peers.is_one_process).then(|| device.driver.communicator(&peers)).transpose()?;
        Ok(Self { order_matters: reduces && peers.count > 2, peers, communicator })
    }

    /// The exchange as a call, unless it is a copy that the hosts must arrange.
    pub fn call(&self, collective: Collective) -> Option<Call> {
        self.communicator.clone().map(|communicator| Call::Collective(communicator, collective))
    }

    /// Queues a send or a receive. Within a process the receiver copies straight from the sender's buffer, and each
    /// queue waits for the other's signal. So a stage starts its next step as soon as the next stage has begun this one.
    pub fn transfer(&self, queue: &mut dyn Queue, collective: Collective) -> Result<()> {
        if let Some(call) = self.call(collective) {
            return queue.launch(&[call]);
        }
        let send = |to, words: [u64; 2]| self.peers.send(to, bytemuck::bytes_of(&words).into());
        let receive =
            |from| self.peers.receive(from).map(|bytes| bytemuck::pod_read_unaligned::<[u64; 2]>(&bytes));
        match collective.exchange {
            Exchange::Send(to) => {
                send(to, [queue.signal(0)?, collective.from]);
                queue.await_signal(receive(to)?[0])
            }
            Exchange::Receive(from) => {
                let [written, address] = receive(from)?;
                queue.await_signal(written)?;
                queue.copy(collective.to, address, 4 * collective.count)?;
                send(from, [queue.signal(1)?, 0]);
                Ok(())
            }
            Exchange::AllReduce => Err(Error::Step("an all-reduce has no communicator".into())),
        }
    }
}

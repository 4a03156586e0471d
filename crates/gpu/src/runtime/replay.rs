//! A bucket's launches, ready to run. A model that is whole on the device has a single segment.

use dacapo_graph::{HostExecutor, Result, Rows, Step};

use crate::driver::{Call, CommandGraph, Queue};
use crate::plan::launch::{Handover, Launch, Pointer};
use crate::runtime::streaming::{Fetch, Transfer};

enum Stage {
    Graph(CommandGraph),
    Direct(Vec<Call>),
    /// With the addresses of its input and output.
    Host(Handover, [u64; 2]),
    /// Waits for the weights under way, and sends for these.
    Fetch(Vec<Transfer>),
}

pub struct Plan(Vec<Stage>);

impl Plan {
    /// Cuts the launches' calls wherever the host or the bus has to act.
    pub fn new(
        launches: &[Launch],
        calls: Vec<Call>,
        fetches: &[Fetch],
        address: impl Fn(Pointer) -> u64,
        timed: bool,
    ) -> Self {
        let mut stages = Vec::new();
        let push = |stages: &mut Vec<Stage>, call| match stages.last_mut() {
            Some(Stage::Direct(calls)) => calls.push(call),
            _ => stages.push(Stage::Direct(vec![call])),
        };
        // Each fetch runs beside the segment before the one that needs it.
        let transfers = |turn: usize| fetches.get(turn).map_or(Vec::new(), |fetch| fetch.transfers.clone());
        stages.extend(fetches.first().map(|_| Stage::Fetch(transfers(0))));
        for (index, (launch, call)) in launches.iter().zip(calls).enumerate() {
            if let Some(turn) = fetches.iter().position(|fetch| fetch.launch == index) {
                stages.push(Stage::Fetch(transfers(turn + 1)));
            }
            if launch.handover.is_none() || timed {
                push(&mut stages, call);
            }
            if let Some(handover) = launch.handover {
                let input = handover.input.map_or(0, |input| address(input.first));
                stages.push(Stage::Host(handover, [input, address(handover.output)]));
            }
        }
        Self(stages)
    }

    pub fn whole(calls: Vec<Call>) -> Self {
        Self(vec![Stage::Direct(calls)])
    }

    /// Makes each segment one graph.
    pub fn record(self, queue: &mut dyn Queue) -> Result<Self> {
        let record = |stage| match stage {
            Stage::Direct(calls) => queue.record(&calls).map(Stage::Graph),
            stage => Ok(stage),
        };
        self.0.into_iter().map(record).collect::<Result<_>>().map(Self)
    }

    /// The one graph that is all of the plan, if there is such.
    pub fn recording(&self) -> Option<CommandGraph> {
        if let [Stage::Graph(recording)] = self.0[..] { Some(recording) } else { None }
    }

    pub fn graphs(&self) -> usize {
        self.0.iter().filter(|stage| matches!(stage, Stage::Graph(_))).count()
    }

    /// Returns once the last segment is queued. The step must have been uploaded.
    pub fn start(
        &self,
        queue: &mut dyn Queue,
        mut host: Option<(&mut HostExecutor, Step<'_>)>,
    ) -> Result<()> {
        self.0.iter().try_for_each(|stage| match stage {
            Stage::Graph(recording) => queue.replay(*recording),
            Stage::Direct(calls) => queue.launch(calls),
            Stage::Host(handover, addresses) => {
                let (host, step) = host.as_mut().expect("only a split model hands anything over");
                hand_over(queue, host, *step, handover, *addresses)
            }
            Stage::Fetch(transfers) => {
                queue.join()?;
                transfers.iter().try_for_each(|copy| queue.copy_aside(copy.to, copy.from, copy.bytes))
            }
        })
    }
}

fn hand_over(
    queue: &mut dyn Queue,
    host: &mut HostExecutor,
    step: Step<'_>,
    &Handover { part, rows, input, width, .. }: &Handover,
    [from, to]: [u64; 2],
) -> Result<()> {
    let count = if rows == Rows::Tokens { step.tokens() } else { step.outputs() };
    let output = match input {
        None => host.run(part, step, &[])?,
        Some(input) => {
            let bytes = 4 * ((count - 1) * input.stride + width);
            let values: &[f32] = bytemuck::cast_slice(queue.download(from, bytes)?);
            if values.len() == count * width {
                host.run(part, step, values)?
            } else {
                let packed: Vec<_> =
                    values.chunks(input.stride).flat_map(|row| &row[..width]).copied().collect();
                host.run(part, step, &packed)?
            }
        }
    };
    queue.upload(to, bytemuck::cast_slice(output))
}

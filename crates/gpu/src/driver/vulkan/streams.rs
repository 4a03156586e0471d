//! Streams on a device's one queue. All work runs in the order of its submission, so a stream is only a name,
//! and an event is the number of a submission.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use ash::vk::CommandBufferUsageFlags as Usage;
use dacapo_graph::Result;

use super::Shared;
use super::commands::{ARGUMENT_BYTES, Commands, Dispatch, batches};
use super::memory::Buffer;
use crate::driver::interface::Call;
use crate::driver::stream_queue::{Direction, GraphExec, Stream, Streams};

/// A shorter copy waits for the work that follows it, which saves a submission.
const EAGER_COPY_BYTES: usize = 1 << 20;

pub struct VulkanStreams {
    state: RefCell<State>,
    arguments: Buffer,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct State {
    /// Being recorded.
    open: Option<Commands>,
    /// Each with its submission, after which it can be used again.
    submitted: VecDeque<(u64, Commands)>,
    graphs: Vec<Vec<Commands>>,
    /// This queue's latest submission, and the one that its event marks.
    last: u64,
    marked: u64,
}

impl VulkanStreams {
    pub fn new(shared: Arc<Shared>) -> Result<Self> {
        let arguments = Buffer::on_device(&shared.memory.context, ARGUMENT_BYTES as u64)?;
        Ok(Self { state: RefCell::default(), arguments, shared })
    }

    fn open<'a>(&self, state: &'a mut State) -> Result<&'a mut Commands> {
        if let Some(open) = state.open.take() {
            return Ok(state.open.insert(open));
        }
        let context = &self.shared.memory.context;
        let ended = context.ended()?;
        let idle = state.submitted.pop_front_if(|(submission, _)| *submission <= ended);
        let mut commands = idle.map_or_else(|| Commands::new(context), |(_, commands)| Ok(commands))?;
        commands.begin(Usage::ONE_TIME_SUBMIT)?;
        Ok(state.open.insert(commands))
    }

    /// Submits what is open, and `next` with it.
    fn flush(&self, state: &mut State, next: Option<&Commands>) -> Result<()> {
        let open = state.open.take();
        open.iter().try_for_each(Commands::end)?;
        let handles = Vec::from_iter(open.iter().chain(next).map(|commands| commands.handle));
        if !handles.is_empty() {
            state.last = self.shared.memory.context.submit(&handles)?;
        }
        state.submitted.extend(open.map(|commands| (state.last, commands)));
        Ok(())
    }

    fn dispatches<'a>(&self, calls: &'a [Call]) -> Vec<Dispatch<'a>> {
        let dispatch = |call: &'a Call| match call {
            Call::Kernel(call) => (call, self.shared.pipelines(call.function)),
            Call::Collective(..) => unreachable!("Vulkan makes no communicator"),
        };
        calls.iter().map(dispatch).collect()
    }
}

impl Streams for VulkanStreams {
    fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.shared.memory.allocate_pinned(bytes)
    }

    fn free_pinned(&self, address: u64) {
        self.shared.memory.free(address);
    }

    fn create(&self) -> Result<Stream> {
        Ok(Stream { handle: 0, event: 0 })
    }

    fn destroy(&self, _: Stream, _: &[GraphExec]) {}

    fn copy(&self, _: Stream, _: Direction, to: u64, from: u64, bytes: usize) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        if bytes > 0 {
            self.open(state)?.copy(&self.shared.memory, to, from, bytes);
        }
        if bytes < EAGER_COPY_BYTES { Ok(()) } else { self.flush(state, None) }
    }

    fn launch(&self, _: Stream, calls: &[Call]) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        batches(&self.dispatches(calls)).try_for_each(|batch| {
            self.open(state)?.launch(&self.shared.memory, batch, &self.arguments)?;
            self.flush(state, None)
        })
    }

    fn capture(&self, _: Stream, calls: &[Call]) -> Result<GraphExec> {
        let record = |batch| {
            let mut commands = Commands::new(&self.shared.memory.context)?;
            // The next step may be submitted before this one has ended.
            commands.begin(Usage::SIMULTANEOUS_USE)?;
            commands.launch(&self.shared.memory, batch, &self.arguments)?;
            commands.end().map(|()| commands)
        };
        let (dispatches, graphs) = (self.dispatches(calls), &mut self.state.borrow_mut().graphs);
        graphs.push(batches(&dispatches).map(record).collect::<Result<_>>()?);
        Ok(GraphExec(graphs.len() - 1))
    }

    fn replay(&self, _: Stream, graph: GraphExec) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        let batches = std::mem::take(&mut state.graphs[graph.0]);
        let submitted = batches.iter().try_for_each(|batch| self.flush(state, Some(batch)));
        state.graphs[graph.0] = batches;
        submitted
    }

    fn record_event(&self, _: Stream, _: usize) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        self.flush(state, None).map(|()| state.marked = state.last)
    }

    fn wait_event(&self, _: Stream, _: usize) -> Result<()> {
        Ok(())
    }

    /// The queue's events are one, so this may wait for more than it must.
    fn synchronize_event(&self, _: usize) -> Result<()> {
        self.shared.memory.context.wait(self.state.borrow().marked)
    }

    fn finish(&self, _: Stream) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        self.flush(state, None)?;
        self.shared.memory.context.wait(state.last)?;
        state.submitted.iter_mut().for_each(|(_, commands)| commands.release());
        Ok(())
    }
}

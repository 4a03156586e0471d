//! Sizes `convolution.cu`, and the delta net's recurrent or chunked kernels.

use dacapo_graph::{NodeId, Result, Rows, Shape, StateId, WeightId};

use super::materialize::Requirement;
use super::{Lowering, check_head_sizes};
use crate::plan::launch::Launch;

const THREADS: usize = 256;
/// Tokens in a chunk of `delta_chunks.cuh`, and the size of its `Couplings`.
const CHUNK_TOKENS: usize = 64;
const COUPLINGS_BYTES: usize = 20 * 512 + 8 * CHUNK_TOKENS;
/// Up to this many tokens, the recurrence is over before a chunk has been prepared.
const FEW_TOKENS: usize = 16;
const DELTA_INPUTS: [&str; 5] = ["queries", "keys", "values", "log_decay", "beta"];

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, id: NodeId, taps: WeightId, state: StateId) -> Launch {
        let (input, channels) = (self.graph[id].inputs[0], self.graph[id].shape.dim);
        self.materialize(Rows::Tokens, vec![Requirement::F32Rows(input)]);
        let rows_each = if self.bucket.decode || self.bucket.tokens <= 128 { 1 } else { 8 };
        self.launch("convolution", THREADS, Rows::Tokens)
            .constant("CHANNELS", channels)
            .constant("TAPS", self.graph[taps].columns)
            .constant("ROWS_PER_THREAD", rows_each)
            .grid([channels.div_ceil(THREADS), self.bucket.tokens.div_ceil(rows_each), 1])
            .pointer("const int* live_rows", self.step.live_rows(Rows::Tokens))
            .pointer("const SpanInfo* spans", self.step.spans(Rows::Tokens))
            .pointer("const float* taps", self.fused.weights.floats[&taps])
            .pointer("float* state", self.caches.state(state))
            .argument("input", self.values(input))
            .argument("out", Some(self.store(id)))
            .sizes(channels.to_string())
            .covers([], 2 * self.bytes_of(id))
    }

    pub(super) fn delta_net(&mut self, id: NodeId, state: StateId) -> Result<Launch> {
        let node = &self.graph[id];
        let (keys, values) = (self.graph[node.inputs[0]].shape, node.shape);
        check_head_sizes("a delta net", [keys.dim, values.dim], 576)?;
        self.materialize(Rows::Tokens, node.inputs.iter().copied().map(Requirement::F32Rows).collect());
        let stages = (self.target.shared_bytes - 64) / (directions_bytes(keys) + COUPLINGS_BYTES);
        let is_long = !self.bucket.decode && self.bucket.tokens > FEW_TOKENS;
        let launch = if is_long && stages > 0 && !self.deterministic {
            self.chunked_delta_net(id, stages.min(3))
        } else {
            self.with_delta_inputs(self.recurrent_delta_net(keys, values), id)
        };
        let input_bytes: usize = node.inputs.iter().map(|&input| self.bytes_of(input)).sum();
        Ok(launch
            .pointer("float* state", self.caches.state(state))
            .argument("out", Some(self.store(id)))
            .covers([], input_bytes + self.bytes_of(id) + 8 * self.graph[state]))
    }

    fn with_delta_inputs(&self, launch: Launch, id: NodeId) -> Launch {
        let node = &self.graph[id];
        let (keys, values) = (self.graph[node.inputs[0]].shape, node.shape);
        let inputs = DELTA_INPUTS.iter().zip(&node.inputs);
        (inputs.fold(launch, |launch, (name, &input)| launch.argument(name, self.values(input))))
            .constant("KEY_HEADS", keys.heads)
            .constant("KEY_DIM", keys.dim)
            .constant("VALUE_DIM", values.dim)
            .pointer("const SpanInfo* spans", self.step.spans(Rows::Tokens))
            .sizes(format!("{}/{} x {}", values.heads, keys.heads, keys.dim))
    }

    fn recurrent_delta_net(&self, keys: Shape, values: Shape) -> Launch {
        const COLUMNS: usize = THREADS / 8;
        let bytes_for = |tokens: usize| 2 * tokens * 4 * (2 * keys.dim + COLUMNS + 4);
        let tokens =
            [16, 8].into_iter().find(|&tokens| bytes_for(tokens) <= self.target.shared_bytes).unwrap_or(4);
        self.with_pdl_overlap(
            Launch::new("delta_net", THREADS),
            [values.dim / COLUMNS, values.heads, self.spans],
        )
        .constant("STAGE_TOKENS", tokens)
        .shared(bytes_for(tokens))
    }

    /// Launches the preparation, and returns the scan.
    fn chunked_delta_net(&mut self, id: NodeId, stages: usize) -> Launch {
        let node = &self.graph[id];
        let (keys, values) = (self.graph[node.inputs[0]].shape, node.shape);
        let chunks = self.bucket.tokens.div_ceil(CHUNK_TOKENS) + self.spans - 1;
        let directions = self.buffer(chunks * keys.heads * directions_bytes(keys));
        let couplings = self.buffer(chunks * values.heads * COUPLINGS_BYTES);
        let linked = |launch| {
            self.with_delta_inputs(launch, id)
                .pointer("u8* qk_tiles", directions)
                .pointer("u8* chunk_matrices", couplings)
        };
        let system_bytes = 4 * CHUNK_TOKENS * (CHUNK_TOKENS + 4);
        let prepare = linked(Launch::new("delta_prepare", 2 * CHUNK_TOKENS))
            .grid([values.heads, chunks, 1])
            .shared((2 * 2 * CHUNK_TOKENS * keys.dim).max(system_bytes) + 8 * CHUNK_TOKENS)
            .argument("span_count", self.spans);

        // A warp has 16 columns. Fewer warps in a block run faster, as long as all blocks run at once.
        let sizes = [2, 4].into_iter().filter(|warps| values.dim.is_multiple_of(16 * warps));
        let warps = sizes
            .min_by_key(|warps| (values.width() / (16 * warps)).div_ceil(self.target.multiprocessors))
            .unwrap_or(2);
        let scan = linked(Launch::new("delta_scan", 32 * warps).producer_warps(1))
            .constant("STAGES", stages)
            .grid([values.dim / (16 * warps), values.heads, self.spans])
            .shared(stages * (directions_bytes(keys) + COUPLINGS_BYTES + 16));
        self.launches.push(prepare.covers([node.op.name()], 0));
        scan
    }
}

/// The size of `Directions` in `delta_chunks.cuh`.
fn directions_bytes(keys: Shape) -> usize {
    3 * 2 * CHUNK_TOKENS * keys.dim
}

//! Sizes `convolution.cu` and `delta_net.cu`.

use dacapo_graph::{NodeId, Result, Rows, StateId, WeightId};

use super::supply::Need;
use super::{Lowering, check_head_sizes};
use crate::launch::Launch;

const THREADS: usize = 256;

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, id: NodeId, taps: WeightId, state: StateId) -> Launch {
        let (input, channels) = (self.graph[id].inputs[0], self.graph[id].shape.dim);
        self.supply(Rows::Tokens, vec![Need::Values(input)]);
        self.launch("convolution", THREADS, Rows::Tokens)
            .constant("CHANNELS", channels)
            .constant("TAPS", self.graph[taps].columns)
            .grid([self.bucket.tokens, channels.div_ceil(THREADS), 1])
            .pointer("const SpanInfo* spans", self.step.spans(Rows::Tokens))
            .pointer("const float* taps", self.fused.weights.floats[&taps])
            .pointer("float* state", self.caches.state(state))
            .argument("input", self.values(input))
            .argument("out", Some(self.store(id)))
            .sizes(channels.to_string())
            .covers([], 2 * self.bytes_of(id))
    }

    pub(super) fn delta_net(&mut self, id: NodeId, state: StateId) -> Result<Launch> {
        const COLUMNS: usize = THREADS / 8;
        const STAGE_TOKENS: usize = 16;
        let node = &self.graph[id];
        let (keys, values) = (self.graph[node.inputs[0]].shape, node.shape);
        check_head_sizes("a delta net", [keys.dim, values.dim], 576)?;
        let launch = self
            .launch("delta_net", THREADS, Rows::Tokens)
            .constant("KEY_HEADS", keys.heads)
            .constant("KEY_DIM", keys.dim)
            .constant("VALUE_DIM", values.dim)
            .constant("STAGE_TOKENS", STAGE_TOKENS)
            .grid([values.dim / COLUMNS, values.heads, self.spans])
            .shared(2 * STAGE_TOKENS * 4 * (2 * keys.dim + COLUMNS + 4))
            .pointer("const SpanInfo* spans", self.step.spans(Rows::Tokens))
            .pointer("float* state", self.caches.state(state))
            .sizes(format!("{}/{} x {}", values.heads, keys.heads, keys.dim));
        let needs = node.inputs.iter().copied().map(Need::Values).collect();
        let mut launch =
            self.supply_to(launch, Rows::Tokens, needs, self.bucket.tokens <= crate::tune("DN_HOST", 1));
        for (name, &input) in ["queries", "keys", "values", "log_decay", "beta"].iter().zip(&node.inputs) {
            launch = launch.argument(name, self.values(input)).covers([], self.bytes_of(input));
        }
        Ok(launch.argument("out", Some(self.store(id))).covers([], self.bytes_of(id) + 8 * self.graph[state]))
    }
}

//! Sizes `attention_backward_dq.cu` and `attention_backward_dkv.cu`.

use dacapo_graph::{CacheId, NodeId, Result, Rows, Shape};

use super::Lowering;
use super::materialize::Requirement;
use crate::plan::fusion::K_TILE;
use crate::plan::launch::Launch;

const NOTE_BYTES: usize = 16;

impl Lowering<'_> {
    pub(super) fn attention_gradient(
        &mut self,
        id: NodeId,
        cache_id: CacheId,
        scale: f32,
        cap: Option<f32>,
    ) -> Result<Launch> {
        let (&[queries, _, d_out, drifts], cache) = (&self.graph[id].inputs[..], self.graph[cache_id]) else {
            unreachable!("it has four inputs");
        };
        let (capacity, heads) = (self.capacity(id), self.graph[queries].shape.heads);
        let shape = Shape::flat(self.graph[d_out].shape.width());
        let gradients = self.operand(capacity, shape.dim.next_multiple_of(K_TILE), 1, true);
        self.materialize(
            Rows::Tokens,
            vec![
                Requirement::Operand { node: d_out, shape, scaled: true, to: Some(gradients) },
                Requirement::F32Rows(drifts),
            ],
        );

        // They are there already if the attention was computed again, and its result was not simply kept.
        let queries = self.written.get(&queries).copied().unwrap_or_else(|| {
            let (operand, need) = self.queries(queries, capacity);
            self.materialize(Rows::Tokens, vec![need]);
            operand
        });

        let padded = [cache.key_dim, cache.value_dim].map(|dim| dim.next_multiple_of(K_TILE));
        // A lane keeps half of the columns in registers, for keys and for values.
        let columns =
            if padded.iter().all(|dim| dim.is_multiple_of(128)) && self.target.hopper { 128 } else { 64 };
        let shared = |(own, streamed): (usize, usize)| {
            2 * (own + 2 * streamed) * (padded[0] + padded[1]) + 2 * NOTE_BYTES * streamed
        };
        // Hopper's products take a warpgroup, which the third shape still has for heads of 576.
        // RDNA lacks the registers for the first.
        let shapes = [(64, 64), (64, 32), (64, 16), (32, 16), (16, 16)];
        let mut shapes = shapes.into_iter().skip(usize::from(self.target.is_amd()));
        let shape @ (own, streamed) =
            shapes.find(|&shape| shared(shape) <= self.target.shared_bytes).unwrap_or((16, 16));

        let (notes, out, drifts) =
            (self.buffer(NOTE_BYTES * capacity * heads), self.store(id), self.in_memory(drifts));
        let launch = |name, dim: usize, tiles| {
            let launch = Launch::new(name, 2 * own)
                .constant("COLUMNS", columns)
                .constant("STREAMED", streamed)
                .grid([cache.kv_heads * dim.div_ceil(columns), tiles, 1])
                .shared(shared(shape))
                .pointer("const SpanInfo* spans", self.step.spans(Rows::Tokens))
                .argument("span_count", self.spans)
                .argument("capacity", capacity)
                .pointer("u8* softmax_stats", notes)
                .argument("d_out", Some(gradients))
                .argument("deltas", Some(drifts))
                .argument("gradients", Some(out));
            let launch = self.over_cache(launch, cache_id, queries, heads, scale, cap);
            launch.covers([self.graph[id].op.name()], self.bytes_of(id))
        };
        let of_queries = launch(
            "attention_backward_dq",
            cache.key_dim,
            self.query_tiles(Rows::Tokens, heads / cache.kv_heads, own),
        );
        let of_keys = launch(
            "attention_backward_dkv",
            padded[0].max(padded[1]),
            self.query_tiles(Rows::Tokens, 1, own),
        );
        self.launches.push(of_queries);
        Ok(of_keys)
    }
}

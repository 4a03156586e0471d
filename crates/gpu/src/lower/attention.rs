//! Sizes `attend_rows.cu` and `attend_spans.cu`.

use dacapo_graph::{CacheId, KvCache, NodeId, Result, Rows, Shape, Window};

use super::supply::Need;
use super::{Lowering, check_head_sizes};
use crate::fusion::CHUNK;
use crate::launch::{Destination, Launch, Place};
use crate::tune;

const LARGEST_HEAD: usize = 576;
/// Up to this many rows, reading the cache once for each costs less than leaving most of the GPU idle.
const FEW_ROWS: usize = 16;

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        id: NodeId,
        cache_id: CacheId,
        scale: f32,
        cap: Option<f32>,
    ) -> Result<Launch> {
        let (node, cache) = (&self.graph[id], self.graph[cache_id]);
        check_head_sizes("attention", [cache.key_dim, cache.value_dim], LARGEST_HEAD)?;
        let (rows, capacity, group) = (node.rows, self.capacity(id), node.shape.heads / cache.kv_heads);
        let shape = Shape::flat(node.shape.heads * cache.key_dim);
        let queries = self.operand(capacity, shape.dim.next_multiple_of(CHUNK), 1, false);
        let needs = vec![
            Need::Append(node.inputs[1]),
            Need::Operand { node: node.inputs[0], shape, scaled: false, to: Some(queries) },
        ];

        let launch = if self.bucket.decode || capacity <= FEW_ROWS {
            let launch = self.attend_rows(rows, cache, group);
            // A block can append its own row's entry, but not the entries of the rows before it.
            let may_host = (self.bucket.decode || rows == Rows::Outputs) && capacity <= tune("AT_HOST", 8);
            self.supply_to(launch, rows, needs, may_host)
        } else {
            self.supply(rows, needs);
            self.attend_spans(rows, cache, group)
        };
        let out = match self.fused.sole_reader(id).filter(|reader| reader.experts.is_none()) {
            Some(reader) => Destination::Operand(self.operand_of(reader)),
            None => Destination::Values(self.store(id).first),
        };
        let window = match cache.window {
            Window::Last(count) => count,
            Window::Full => usize::MAX,
        };
        Ok(launch
            .constant("KV_HEADS", cache.kv_heads)
            .constant("GROUP", group)
            .constant("KEY_DIM", cache.key_dim)
            .constant("VALUE_DIM", cache.value_dim)
            .constant("LATENT", cache.latent)
            .constant("CAPPED", cap.is_some())
            .pointer("const u16* cache", self.caches.cache(cache_id))
            .argument("pages", self.step.pages(cache.pool))
            .argument("queries", Some(queries))
            .argument("window", window.min(i32::MAX as usize))
            .argument("scale", scale)
            .argument("cap", cap.unwrap_or(0.0))
            .argument("out", out)
            .sizes(format!("{}/{} x {}", node.shape.heads, cache.kv_heads, cache.key_dim))
            .covers([], 2 * capacity * (shape.dim + node.shape.width())))
    }

    fn attend_rows(&mut self, rows: Rows, cache: KvCache, group: usize) -> Launch {
        const WARPS: usize = 8;
        const MOST_SPLITS: usize = 32;
        // A lane keeps a quarter of the columns for each eight heads in registers.
        let (columns, heads) = (
            cache.value_dim.next_multiple_of(64).min(128),
            group.div_ceil(group.div_ceil(tune("AT_HEADS", 20))),
        );
        let (capacity, per_row) = (
            self.bucket.rows(rows),
            cache.kv_heads * group.div_ceil(heads) * cache.value_dim.div_ceil(columns),
        );
        let splits = (self.target.multiprocessors / (capacity * per_row)).clamp(1, MOST_SPLITS);
        let partial_bytes = 4 * heads * (columns + 4);
        let partials = (splits > 1).then(|| self.buffer(capacity * per_row * splits * partial_bytes));
        self.launch("attend_rows", 32 * WARPS, rows)
            .constant("COLUMNS", columns)
            .constant("HEADS", heads)
            .constant("UNSPLIT_PAGES", tune("AT_UNSPLIT", 2 * WARPS))
            .grid([splits, per_row, capacity])
            .shared(WARPS * partial_bytes + 16)
            .pointer("float* partials", partials)
            .pointer("u32* flags", Place::Flags.at(0))
    }

    fn attend_spans(&mut self, rows: Rows, cache: KvCache, group: usize) -> Launch {
        // A lane keeps half of the columns for each fragment in registers.
        let columns = cache.value_dim.div_ceil(cache.value_dim.div_ceil(256)).next_multiple_of(16);
        let shared = |&(warps, fragments, keys): &(usize, usize, usize)| {
            16 * warps * fragments * (2 * cache.key_dim + 16)
                + 2 * keys * (2 * (cache.key_dim + columns) + 16)
        };
        let shapes = [(4, 2, 64), (4, 2, 32), (8, 1, 64), (8, 1, 32), (4, 1, 32), (4, 1, 16), (2, 1, 16)];
        let fits = |shape: &(usize, usize, usize)| {
            shape.1 * columns <= 256 && shared(shape) <= self.target.shared_bytes
        };
        let shape @ (warps, fragments, keys) =
            shapes.into_iter().skip(tune("AT_SHAPE", 0)).find(fits).unwrap_or(shapes[shapes.len() - 1]);
        // Each span can end in a tile that it does not fill.
        let tiles = (self.bucket.rows(rows) * group).div_ceil(16 * warps * fragments) + self.spans - 1;
        Launch::new("attend_spans", 32 * warps)
            .constant("COLUMNS", columns)
            .constant("FRAGMENTS", fragments)
            .constant("KEYS", keys)
            .grid([cache.kv_heads * cache.value_dim.div_ceil(columns), tiles, 1])
            .shared(shared(&shape))
            .pointer("const SpanInfo* spans", self.step.spans(rows))
            .argument("span_count", self.spans)
    }
}

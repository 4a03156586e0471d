//! Chooses and sizes one of `attention_decode.cu`, `attention_prefill_wgmma.cu`, `attention_prefill_wmma.cu` and `attention_prefill_mma.cu`.

use dacapo_gguf::BlockType;
use dacapo_graph::{CacheId, Error, KvCache, NodeId, Result, Rows, Shape, Window};

use super::materialize::Requirement;
use super::{Lowering, check_head_sizes};
use crate::plan::fusion::K_TILE;
use crate::plan::launch::{Destination, Launch, Operand, Place};

const LARGEST_HEAD: usize = 576;
/// Up to this many rows, reading the cache once for each costs less than leaving most of the GPU idle.
const FEW_ROWS: usize = 16;
/// Every block repeats the prologue for its row, which pays only while most of the GPU is idle.
const MOST_HOSTED_ROWS: usize = 8;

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
        if scale <= 0.0 {
            let cause = format!("on a GPU the scale of attention must be positive, not {scale}");
            return Err(Error::Unsupported(format!("{cause}; run the model with --device cpu")));
        }
        let (rows, capacity, group) = (node.rows, self.capacity(id), node.shape.heads / cache.kv_heads);
        let (queries, need) = self.queries(node.inputs[0], capacity);
        let needs = vec![Requirement::Append(node.inputs[1]), need];

        let launch = if (self.bucket.decode || capacity <= FEW_ROWS) && !self.deterministic {
            let launch = self.attend_rows(rows, cache, group);
            // A block can append its own row's entry, but not the entries of the rows before it.
            let may_host = (self.bucket.decode || rows == Rows::Outputs) && capacity <= MOST_HOSTED_ROWS;
            let room = self.target.half_shared_bytes();
            let hosted = may_host.then(|| self.prologue(&launch, rows, needs.clone(), room)).flatten();
            if hosted.is_none() {
                self.materialize(rows, needs);
            }
            let has_prologue = hosted.is_some();
            hosted.map_or(launch, |(host, _)| host).constant("HAS_PROLOGUE", has_prologue)
        } else {
            self.materialize(rows, needs);
            let launch =
                self.attend_groups(rows, cache, group).or_else(|| self.attend_wmma(rows, cache, group));
            (launch.unwrap_or_else(|| self.attend_spans(rows, cache, group)))
                .pointer("const SpanInfo* spans", self.step.spans(rows))
                .argument("span_count", self.spans)
        };
        let out = match self.fused.sole_reader(id).filter(|reader| reader.experts.is_none()) {
            Some(reader) => Destination::Operand(self.operand_of(reader, false)),
            None => Destination::F32Rows(self.store(id).first),
        };
        let launch = self.over_cache(launch, cache_id, queries, node.shape.heads, scale, cap);
        let bytes = 2 * capacity * node.shape.heads * (cache.key_dim + cache.value_dim);
        Ok(launch.argument("out", out).covers([], bytes))
    }

    /// Room for a node as queries, and the need that fills it.
    pub(super) fn queries(&mut self, node: NodeId, capacity: usize) -> (Operand, Requirement) {
        let shape = Shape::flat(self.graph[node].shape.width());
        let operand = self.operand(capacity, shape.dim.next_multiple_of(K_TILE), 1, false);
        self.written.insert(node, operand);
        (operand, Requirement::Operand { node, shape, scaled: false, to: Some(operand) })
    }

    /// Declares what `attention.cuh` needs.
    pub(super) fn over_cache(
        &self,
        launch: Launch,
        cache_id: CacheId,
        queries: Operand,
        heads: usize,
        scale: f32,
        cap: Option<f32>,
    ) -> Launch {
        let cache = self.graph[cache_id];
        let window = match cache.window {
            Window::Last(count) => count,
            Window::Full => usize::MAX,
        };
        let types = match (cache.key_type, cache.value_type) {
            (BlockType::F16, BlockType::F16) => String::new(),
            (keys, values) => format!(" {keys}/{values}"),
        };
        launch
            .constant("KV_HEADS", cache.kv_heads)
            .constant("GROUP", heads / cache.kv_heads)
            .constant("KEY_DIM", cache.key_dim)
            .constant("VALUE_DIM", cache.value_dim)
            .constant("LATENT", cache.latent)
            .constant("Q8_KEYS", cache.key_type == BlockType::Q8_0)
            .constant("Q8_VALUES", cache.value_type == BlockType::Q8_0)
            .constant("CAPPED", cap.is_some())
            .pointer("const u16* cache", self.caches.cache(cache_id))
            .argument("pages", self.step.pages(cache.pool))
            .argument("queries", Some(queries))
            .argument("window", window.min(i32::MAX as usize))
            .argument("scale", scale)
            .argument("cap", cap.unwrap_or(0.0))
            .sizes(format!("{heads}/{} x {}{types}", cache.kv_heads, cache.key_dim))
    }

    fn attend_rows(&mut self, rows: Rows, cache: KvCache, group: usize) -> Launch {
        const WARPS: usize = 8;
        const MOST_SPLITS: usize = 32;
        // A lane keeps a quarter of the columns in registers, and a product has room for eight heads.
        let (columns, heads) =
            (cache.value_dim.next_multiple_of(64).min(128), group.div_ceil(group.div_ceil(8)));
        let (capacity, per_row) = (
            self.bucket.rows(rows),
            cache.kv_heads * group.div_ceil(heads) * cache.value_dim.div_ceil(columns),
        );
        let splits = (self.target.multiprocessors / (capacity * per_row)).clamp(1, MOST_SPLITS);
        let partial_bytes = 4 * heads * (columns + 4);
        let partials = (splits > 1).then(|| self.buffer(capacity * per_row * splits * partial_bytes));
        self.with_pdl_overlap(self.launch("attention_decode", 32 * WARPS, rows), [splits, per_row, capacity])
            .constant("COLUMNS", columns)
            .constant("HEADS", heads)
            .shared(WARPS * partial_bytes + 16)
            .pointer("float* partials", partials)
            .pointer("u32* flags", Place::Flags.at(0))
    }

    /// The most tiles of queries that a step can have, as each span can end in one that it does not fill.
    pub(super) fn query_tiles(&self, rows: Rows, group: usize, queries: usize) -> usize {
        (self.bucket.rows(rows) * group).div_ceil(queries) + self.spans - 1
    }

    /// Only on Hopper, and for the sizes that its warpgroup products have.
    fn attend_groups(&self, rows: Rows, cache: KvCache, group: usize) -> Option<Launch> {
        const BARRIER_BYTES: usize = 256;
        let KvCache { key_dim, value_dim, latent, .. } = cache;
        if !self.target.hopper || !key_dim.is_multiple_of(64) || ![64, 128, 256, 512].contains(&value_dim) {
            return None;
        }
        let columns = value_dim.min(256);
        let queries = 128 * columns / value_dim;
        let room = self.target.shared_bytes - BARRIER_BYTES - 2 * queries * key_dim;
        // A lane keeps half of the columns and three quarters of the keys in registers.
        let (keys, key_stages, value_stages) =
            [128, 64, 32].into_iter().filter(|keys| keys * columns <= 128 * 128).find_map(|keys| {
                let (key_bytes, value_bytes) =
                    (2 * keys * key_dim, if latent { 0 } else { 2 * keys * value_dim });
                let stages = (room / (key_bytes + value_bytes)).min(4);
                let key_stages =
                    if latent { stages } else { ((room - stages * value_bytes) / key_bytes).min(4) };
                // Latent stages are held for two tiles' time.
                (stages >= 2 + usize::from(latent)).then_some((keys, key_stages, stages))
            })?;
        let stage_bytes =
            2 * keys * (key_stages * key_dim + if latent { 0 } else { value_stages * value_dim });
        let items = cache.kv_heads * self.query_tiles(rows, group, queries);
        let launch = Launch::new("attention_prefill_wgmma", 256)
            .producer_warps(4)
            .constant("COLUMNS", columns)
            .constant("KEYS", keys)
            .constant("KEY_STAGES", key_stages)
            .constant("VALUE_STAGES", value_stages)
            .grid([items.min(self.target.multiprocessors), 1, 1])
            .shared(2 * queries * key_dim + stage_bytes + BARRIER_BYTES);
        Some(launch)
    }

    /// Only on AMD's GPUs.
    fn attend_wmma(&self, rows: Rows, cache: KvCache, group: usize) -> Option<Launch> {
        const WARPS: usize = 8;
        // A lane keeps half of the columns and of the keys in registers. With 256 columns some of them spill.
        let blocks = cache.value_dim.div_ceil(192);
        let columns = cache.value_dim.div_ceil(blocks).next_multiple_of(16);
        let keys = if columns.max(cache.key_dim) <= 128 { 64 } else { 32 };
        self.target.is_amd().then(|| {
            Launch::new("attention_prefill_wmma", 32 * WARPS)
                .constant("COLUMNS", columns)
                .constant("KEYS", keys)
                .grid([cache.kv_heads * blocks, self.query_tiles(rows, group, 16 * WARPS), 1])
                .shared(2 * keys * (cache.key_dim + 8) + 2 * columns * (keys + 8))
        })
    }

    fn attend_spans(&self, rows: Rows, cache: KvCache, group: usize) -> Launch {
        // A lane keeps half of the columns in registers.
        let columns = cache.value_dim.div_ceil(cache.value_dim.div_ceil(256)).next_multiple_of(16);
        let shared = |&(warps, keys): &(usize, usize)| {
            16 * warps * (2 * cache.key_dim + 16) + 2 * keys * (2 * (cache.key_dim + columns) + 16)
        };
        let shapes = [(8, 64), (8, 32), (4, 32), (4, 16)];
        let shape @ (warps, keys) =
            shapes.into_iter().find(|shape| shared(shape) <= self.target.shared_bytes).unwrap_or((2, 16));
        Launch::new("attention_prefill_mma", 32 * warps)
            .constant("COLUMNS", columns)
            .constant("KEYS", keys)
            .grid([
                cache.kv_heads * cache.value_dim.div_ceil(columns),
                self.query_tiles(rows, group, 16 * warps),
                1,
            ])
            .shared(shared(&shape))
    }
}

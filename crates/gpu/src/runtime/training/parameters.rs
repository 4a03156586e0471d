//! The one allocation that holds a training run's own data, and the launches that only touch that.

use dacapo_graph::{Graph, Update, WeightId};

use crate::Target;
use crate::plan::fusion::Fused;
use crate::plan::launch::{Launch, Place, Pointer, Word};
use crate::plan::memory::Cursor;
use crate::plan::weights::{Contents, ROW_TILE};

const THREADS: usize = 512;
const MOST_BLOCKS: usize = 4096;
/// The blocks that share one copy of a parameter.
const PACKING_BLOCKS: usize = 4;
/// The kernels' `Update` takes eight floats, and the step's targets follow it.
const UPDATE_WORDS: usize = 8;

pub struct Parameters {
    pub count: usize,
    /// The values, the gradients and the two moments.
    pub lists: [Pointer; 4],
    norm_shares: Pointer,
    /// Changes with each step. It is last, as its length depends on the tokens.
    pub step: Pointer,
}

impl Parameters {
    pub fn new(graph: &Graph) -> Self {
        let (count, mut cursor) =
            (graph.parameters.iter().map(|&id| graph[id].len()).sum(), Cursor::new(Place::Parameters));
        Self {
            count,
            lists: [(); 4].map(|()| cursor.take(4 * count)),
            norm_shares: cursor.take(4 * MOST_BLOCKS),
            step: cursor.take(0),
        }
    }

    pub fn bytes(&self, tokens: usize) -> usize {
        self.targets().offset + 4 * tokens
    }

    pub fn targets(&self) -> Pointer {
        self.step.plus(4 * UPDATE_WORDS)
    }

    pub fn gradient(&self, graph: &Graph, parameter: WeightId) -> Pointer {
        self.lists[1].plus(4 * first_value(graph, parameter).expect("only parameters have gradients"))
    }

    /// What goes to [`Self::step`].
    pub fn encode(update: Option<Update>, targets: &[u32]) -> Vec<u32> {
        let settings = update.map_or([0.0; UPDATE_WORDS], |update| {
            let ([first, second], [of_first, of_second]) = (Update::BETAS, update.corrections());
            [
                update.targets as f32,
                update.rate,
                Update::DECAY,
                Update::EPSILON,
                first,
                second,
                of_first,
                of_second,
            ]
        });
        [&settings.map(f32::to_bits), targets].concat()
    }

    /// Starts a step. `copies` is where the list of [`copies`] lies.
    pub fn pack(&self, copies: Pointer, count: usize) -> Launch {
        Launch::new("pack_parameters", THREADS)
            .grid([PACKING_BLOCKS, count, 1])
            .pointer("const u8* copies", copies)
            .pointer("const float* values", self.lists[0])
            .pointer("u8* weights", Place::Weights.at(0))
            .covers(["PACK"], 6 * self.count)
    }

    /// Ends it.
    pub fn update(&self, target: &Target) -> [Launch; 2] {
        let blocks = (4 * target.multiprocessors).min(self.count.div_ceil(THREADS)).min(MOST_BLOCKS);
        let launch = |name, bytes| {
            Launch::new(name, THREADS)
                .grid([blocks, 1, 1])
                .shared(4 * 32)
                .pointer("const Update* update", self.step)
                .field("u64 count", [Word::Bits(self.count as u64)])
                .pointer("float* values", self.lists[0])
                .pointer("float* gradients", self.lists[1])
                .pointer("float* means", self.lists[2])
                .pointer("float* squares", self.lists[3])
                .pointer("float* partial_norms", self.norm_shares)
                .covers(["OPT_STEP_ADAMW"], bytes * self.count)
        };
        [launch("gradient_norm", 4), launch("adamw", 32)]
    }
}

fn first_value(graph: &Graph, weight: WeightId) -> Option<usize> {
    graph.parameter_ranges().find(|&(id, _)| id == weight).map(|(_, range)| range.start)
}

/// A `Copy` of `pack_parameters.cu` for each place where a matrix holds a parameter.
pub fn copies(fused: &Fused) -> Vec<[u64; 7]> {
    let (graph, mut copies) = (&*fused.graph, Vec::new());
    for matrix in &fused.weights.matrices {
        let (weights, is_transposed) = match &matrix.contents {
            Contents::Stacked(weights) => (&weights[..], false),
            Contents::Transposed(weight) => (std::slice::from_ref(weight), true),
            Contents::Interleaved(..) => continue,
        };
        let mut strip = 0;
        for (first, weight) in weights.iter().filter_map(|&id| Some((first_value(graph, id)?, &graph[id]))) {
            let [along_rows, along_columns, rows, columns] = match is_transposed {
                true => [1, weight.columns, weight.columns, weight.rows],
                false => [weight.columns, 1, weight.rows, weight.columns],
            };
            let (tiles, inverse_scales) = (
                matrix.tiles.offset + strip * matrix.row_tile_bytes(),
                matrix.inverse_scales.offset + 4 * ROW_TILE * strip,
            );
            copies.push(
                [tiles, inverse_scales, first, along_rows, along_columns, rows, columns]
                    .map(|word| word as u64),
            );
            strip += rows.div_ceil(ROW_TILE);
        }
    }
    copies
}
